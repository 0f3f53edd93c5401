"""What a command warns of before its runs start. Each says it once, of the worst of them."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np

from featcache.settings import MAX_VIEWS
from featcache.stores.table import Rows
from featcache.text import counted, some
from trainer.config.memo import Memo
from trainer.config.spec import RunSpec
from trainer.data.grouped import GroupedSplits
from trainer.data.splits import Splits
from trainer.models.images import class_number
from trainer.models.model import Model

USUAL_SOURCES = 8  # in a step
HEAVY_STEP = 1000  # images; the paper's largest has 160
SMALLER_STEP = "lower --batch-size, or name fewer sources with --train-domain"


def split_warnings(
    specs: list[RunSpec], splits: Splits | GroupedSplits, memo: Memo
) -> Iterator[str]:
    if not specs:
        return
    yield from memo.once(("unsaid", splits), lambda: iter(splits.warnings))
    for spec in specs:
        if isinstance(splits, Splits):
            yield from memo.once((splits, spec.holdout), partial(_of_overlap, spec, splits, memo))
        else:  # which leaves copies of test images out
            labels, split = spec.index.labels, spec.split
            trained = labels[np.concatenate(split.labelled)]
            yield from _of_untrained(spec, np.setdiff1d(labels[split.test], trained).tolist())


def _of_untrained(spec: RunSpec, labels: list[int]) -> Iterator[str]:
    known = spec.start.classes if spec.start and spec.is_own_data else []
    names = [spec.index.classes[label] for label in labels]
    if names := [name for name in names if class_number(name, known) < 0]:
        yield f"No training image is of {some(names)}, so those test images will be wrong."


def training_warnings(specs: list[RunSpec]) -> Iterator[str]:
    if not specs:
        return
    yield from _of_heavy_reuse(max(specs, key=_draws_of_an_image))
    yield from _of_heavy_step(max(specs, key=lambda spec: spec.images_a_step))
    shortest = min((spec.objective.recipe for spec in specs), key=lambda recipe: recipe.steps)
    if shortest.warmup > shortest.steps:
        yield (
            f"--warmup {shortest.warmup} outlasts the run's {counted(shortest.steps, 'step')}, so "
            "the learning rate never reaches --lr."
        )
    if start := specs[0].start:
        yield from _of_start(start, specs[0])
    if specs[0].has_pooled_gt:
        yield (
            "The cache has --probes 0, so GT compares only the means of the maps. That is not the "
            "paper's loss, and the run lists it among its departures. Build the cache with "
            "--probes 3, or train without it."
        )


def _of_overlap(spec: RunSpec, splits: Splits, memo: Memo) -> Iterator[str]:
    index, test = spec.index, spec.split.test

    def are_trained_on(
        kind: str, groups: dict[str, Rows], values: Callable[[Rows], list[Hashable]]
    ) -> list[bool]:
        """Counts all domains once and takes some away, or many domains would cost their square."""
        everywhere = memo.once(
            (kind, splits), lambda: Counter(values(np.concatenate([*groups.values()])))
        )
        others = groups.keys() - set(spec.split.sources)
        apart = Counter(value for name in others for value in values(groups[name]))
        return [everywhere[value] > apart[value] for value in values(test)]

    is_known = are_trained_on("labels", splits.labelled, lambda rows: index.labels[rows].tolist())
    unseen = np.unique(index.labels[test[~np.array(is_known, bool)]])
    yield from _of_untrained(spec, unseen.tolist())
    hashes = index.files["hash"]
    if leaks := sum(
        are_trained_on("files", splits.train, lambda rows: [*map(bytes, hashes[rows])])
    ):
        yield (
            f"The training images include copies of {counted(leaks, 'test image')}, which flatters "
            "the test accuracy. `dccl data check` names them."
        )


def _of_start(start: Model, spec: RunSpec) -> Iterator[str]:
    origin = start.record.get("weights_hash")
    if spec.objective.needs.anchors and origin not in (None, spec.networks.identity[1]):
        yield (
            "The model of --init began from other weights than those that anchor this run. If "
            "that is not meant, name them with --weights."
        )
    if all(class_number(name, start.classes) < 0 for name in spec.index.classes):
        yield f"The model of --init has none of these classes, but {some(start.classes)}."


def _draws_of_an_image(spec: RunSpec) -> float:
    """Of the smallest source, since a step draws equally from each."""
    groups = spec.split.train
    return spec.objective.recipe.steps * spec.images_a_step / len(groups) / min(map(len, groups))


def _of_heavy_reuse(spec: RunSpec) -> Iterator[str]:
    limit, recipe, draws = (
        spec.objective.needs.reuse_limit,
        spec.objective.recipe,
        _draws_of_an_image(spec),
    )
    if spec.cache is None or limit is None or (uses := draws / spec.cache.identity.views) <= limit:
        return
    # Other held-out domains leave other sizes, so this is by the dataset's most uneven.
    sizes = [len(group) for group in spec.split.train]
    sizes += [len(larger) for larger, _ in spec.split.held_out.values()]
    epochs = math.floor(0.9 * limit * spec.cache.identity.views * min(sizes) / max(sizes))
    views = math.ceil(draws / limit)
    remedies = [f"train for --epochs {epochs} or fewer" if epochs else "lower --steps"]
    remedies += [f"build the cache with --views {views}"] if views <= MAX_VIEWS else []
    yield (
        f"This run uses some stored views {uses:,.0f} times each, and past {limit} "
        f"{recipe.algorithm} begins to fit them. Either {', or '.join(remedies)}, or train "
        "without --use-cache."
    )


def _of_heavy_step(spec: RunSpec) -> Iterator[str]:
    batch_size = spec.objective.recipe.batch_size
    if spec.images_a_step > max(HEAVY_STEP, USUAL_SOURCES * batch_size):
        yield (
            f"A step is {spec.images_a_step:,} images, {batch_size} from each of "
            f"{spec.images_a_step // batch_size} domains, and may not fit in memory. "
            f"{fewer_sources(spec)}"
        )


def fewer_sources(spec: RunSpec) -> str:
    if spec.objective.needs.every_source:
        return f"{spec.objective.recipe.algorithm} needs them all in every step: {SMALLER_STEP}."
    return "--domains-per-step 4 draws each step from four of them."
