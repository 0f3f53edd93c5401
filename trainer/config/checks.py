"""What is refused, or warned of, before any run starts: a job's own log is read too late."""

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import nn

from featcache.cache.pixels import cache_pixels
from featcache.cache.reader import Cache
from featcache.errors import SettingsError
from featcache.settings import MAX_VIEWS
from featcache.stores.table import Rows
from featcache.text import counted, some
from trainer.config.memo import Memo
from trainer.config.spec import RunSpec
from trainer.data.splits import LEAVE_ONE_OUT, Splits
from trainer.methods.base import built, hook

# Up to this size every byte is checked at the start. Past it, rows are checked as they are read.
_CHECK_WHOLE_UP_TO = 4 * 10**9


def check_run(spec: RunSpec, splits: Splits, memo: Memo) -> None:
    _check_recorded_defaults(spec)
    if spec.folder.is_finished:
        return
    objective, cache, sources = spec.objective, spec.cache, len(spec.split.train)
    alike = json.dumps(objective.in_effect | {"seed": None})
    memo.once((objective.files_hash, alike, spec.networks, sources), lambda: _check_method(spec))
    if cache and cache.manifest.finished:
        memo.once(cache, lambda: _check_cache(cache))
    for warning in memo.once(("unsaid", splits), lambda: iter(splits.warnings)):
        memo.warn(warning)
    memo.once((splits, spec.test_domain), lambda: _warn_of_overlap(spec, splits, memo))
    _warn_of_heavy_reuse(spec, memo)


def _check_recorded_defaults(spec: RunSpec) -> None:
    """Where a version names the runs, a default can change while their names do not."""
    objective, folder = spec.objective, spec.folder
    if objective.method.results_version is None or not (folder.path / "settings.json").is_file():
        return
    for name, value in folder.read_settings()["recipe"].items():
        if objective.in_effect.get(name, value) != value:
            raise SettingsError(
                f"{folder.path} ran with {name} = {value}, and the default is now "
                f"{objective.in_effect[name]}. Raise the method's results_version."
            )


def _check_method(spec: RunSpec) -> None:
    recipe, needs, groups = spec.objective.recipe, spec.objective.needs, spec.split.train
    name, backbone = recipe.algorithm, spec.networks.for_checks
    if (
        recipe.positives != "any"
        and len(np.unique(spec.index.domain_ids[np.concatenate(groups)])) == 1
    ):
        raise SettingsError(
            f"--positives {recipe.positives} needs two source domains, and there is one."
        )
    if len(groups) < needs.sources:
        raise SettingsError(
            f"{name} needs {needs.sources} source domains, and a batch has {len(groups)}."
        )
    if recipe.batch_size < needs.batch_size:
        raise SettingsError(f"{name} needs a --batch-size of {needs.batch_size} or more.")
    with torch.random.fork_rng(devices=[]):
        method, backbone = built(spec.objective.method, recipe, spec.sizes(backbone), backbone)
        optimizers = hook(method, "build_optimizers")(backbone).values()
    tuned = {
        one
        for optimizer in optimizers
        for group in optimizer.param_groups
        for one in group["params"]
    }
    if tuned - {*method.parameters(), *backbone.parameters()}:
        raise SettingsError(
            f"{name} optimizes tensors that are no parameter of its own. Register them."
        )
    if spec.images_a_step < 2 and any(isinstance(one, nn.BatchNorm1d) for one in method.modules()):
        raise SettingsError(
            f"The batch norm of {name} needs two images a step. Raise --batch-size."
        )
    if recipe.probe_init and not isinstance(method.classifier, nn.Linear):
        raise SettingsError(
            f"--probe-init needs a classifier that is one linear layer, unlike {name}'s."
        )


def _check_cache(cache: Cache) -> None:
    cache_pixels(cache)  # refuses a cache that has neither its pixels nor its source
    if cache.manifest.size <= _CHECK_WHOLE_UP_TO:
        cache.refuse_if_any(cache.wrong_checksums())


def _warn_of_overlap(spec: RunSpec, splits: Splits, memo: Memo) -> None:
    index, test = spec.index, spec.split.test

    def are_trained_on(kind: str, values: Callable[[Rows], list[Hashable]]) -> list[bool]:
        """Counts all domains once and takes one away, or many domains would cost their square."""
        groups = splits.train.values()
        everywhere = memo.once((kind, splits), lambda: Counter(values(np.concatenate([*groups]))))
        own = Counter(
            values(splits.train[spec.test_domain]) if spec.protocol == LEAVE_ONE_OUT else []
        )
        return [everywhere[value] > own[value] for value in values(test)]

    is_known = np.array(are_trained_on("labels", lambda rows: index.labels[rows].tolist()), bool)
    if unseen := [index.classes[label] for label in np.unique(index.labels[test[~is_known]])]:
        memo.warn(f"No training image is of {some(unseen)}, so those test images will be wrong.")
    if leaks := sum(are_trained_on("files", lambda rows: [*map(bytes, index.files["hash"][rows])])):
        memo.warn(
            f"The training images include copies of {counted(leaks, 'test image')}, which flatters "
            "the test accuracy. `dccl data check` names them."
        )


def _warn_of_heavy_reuse(spec: RunSpec, memo: Memo) -> None:
    limit, recipe = spec.objective.needs.reuse_limit, spec.objective.recipe
    if spec.cache is None or limit is None:
        return
    draws = recipe.steps * recipe.batch_size / min(map(len, spec.split.train))
    uses = draws / spec.cache.identity.views
    if uses > limit:
        views = math.ceil(draws / limit)
        remedy = f"Build the cache with --views {views}" if views <= MAX_VIEWS else "Lower --steps"
        memo.warn(
            f"This run uses some stored views {uses:,.0f} times each, and past {limit} "
            f"{recipe.algorithm} begins to fit them. {remedy}, or train without --use-cache."
        )
