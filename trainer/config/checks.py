"""What is refused, or warned of, before any run starts: a job's own log is read too late."""

import copy
import dataclasses
import json
from collections.abc import Hashable

import numpy as np
import torch
from torch import nn

from featcache.backbones.backbone import Backbone
from featcache.cache.pixels import cache_pixels
from featcache.cache.reader import Cache
from featcache.device.memory import is_out_of_memory
from featcache.errors import SettingsError
from trainer.config.memo import Memo
from trainer.config.networks import tune_only
from trainer.config.spec import RunSpec
from trainer.config.start import kept_settings
from trainer.config.tokens import too_few_views
from trainer.config.trial import why_not_from_tokens
from trainer.config.warnings import SMALLER_STEP, split_warnings, training_warnings
from trainer.data.grouped import GroupedSplits
from trainer.data.splits import Splits
from trainer.methods.base import Method, built, optimizers_of

# Up to this size every byte is checked at the start. Past it, rows are checked as they are read.
_CHECK_WHOLE_UP_TO = 4 * 10**9


def check_splits(specs: list[RunSpec], splits: Splits | GroupedSplits, memo: Memo) -> None:
    for message in split_warnings(_unfinished(specs), splits, memo):
        memo.warn(message)


def with_fitting_start(specs: list[RunSpec], memo: Memo) -> list[RunSpec]:
    """A probe's start is the default only for a classifier that can take it."""
    first = specs[0]
    recipe = first.objective.recipe
    if not (recipe.is_partial and recipe.probe_init) or first.given.get("probe_init"):
        return specs

    def takes_it() -> bool:
        _check_last_blocks(first, memo)
        with torch.random.fork_rng(devices=[]):
            return _takes_a_probe(first, *_built_unless_too_large(first, first.networks.for_checks))

    if memo.once(("takes a probe", _alike(first)), takes_it):
        return specs
    return [
        dataclasses.replace(spec, objective=spec.objective.without_probe_start()) for spec in specs
    ]


def check_fine_tuning(specs: list[RunSpec], memo: Memo) -> None:
    for spec in specs:
        _check_recorded_defaults(spec, memo)
    unfinished = _unfinished(specs)
    for spec in unfinished:
        _check_run(spec, memo)
    for message in training_warnings(unfinished):
        memo.warn(message)


def _unfinished(specs: list[RunSpec]) -> list[RunSpec]:
    return [spec for spec in specs if not spec.folder.is_finished]


def _alike(spec: RunSpec) -> Hashable:
    """The same for runs whose method is checked alike."""
    recipe = json.dumps(spec.objective.in_effect | {"seed": None})
    return spec.objective.files_hash, recipe, spec.networks, len(spec.split.train)


def _check_run(spec: RunSpec, memo: Memo) -> None:
    objective, cache, split = spec.objective, spec.cache, spec.split
    _check_last_blocks(spec, memo)
    memo.once(_alike(spec), lambda: _check_method(spec))
    if cache and objective.needs.anchors:
        cache.require_views()
    if cache and cache.manifest.finished:
        if not spec.networks.reads_tokens:
            cache_pixels(cache)  # refuses a cache that has neither its pixels nor its source
        memo.once(cache, lambda: _check_cache(cache))
    if spec.teacher:
        spec.teacher.refuse_unless_it_has(np.concatenate([*split.train, *split.validation]))


def _check_last_blocks(spec: RunSpec, memo: Memo) -> None:
    objective, needs, name = spec.objective, spec.objective.needs, spec.objective.recipe.algorithm
    if objective.recipe.lora and objective.recipe.train_only:
        raise SettingsError("--lora and --train-only both say what to train. Give one.")
    if not objective.recipe.tune_last:
        return
    reason = needs.whole_network
    if objective.files and not reason:
        _ = spec.networks.for_checks  # whose own refusal is not the method's
        with torch.random.fork_rng(devices=[]):
            reason = memo.once(("trial", _alike(spec)), lambda: why_not_from_tokens(spec))
    if reason:
        raise _needs_whole_network(spec, reason)
    views = needs.views
    if spec.cache and spec.networks.reads_tokens and views > max(1, spec.cache.identity.views):
        raise too_few_views(spec.cache, name, f"{views} different views of an image")


def _needs_whole_network(spec: RunSpec, reason: str) -> SettingsError:
    recipe = spec.objective.recipe
    remedy = "Train it without that flag and without a cache of tokens."
    if spec.given.get("tune_last"):
        origin = ""
    elif spec.start and "tune_last" in kept_settings(spec.given, spec.start):
        origin = ", which it keeps from --init"
        remedy = "To tune all of that model, add --train-only '*' and use no cache of tokens."
    else:
        origin = ", which its cache of tokens implies"
    return SettingsError(
        f"{recipe.algorithm} cannot train with --tune-last {recipe.tune_last}{origin}: {reason}. "
        f"{remedy} --train-only tunes some layers from images."
    )


def _check_recorded_defaults(spec: RunSpec, memo: Memo) -> None:
    """Where a version names the runs, a default or a file can change while their names do not."""
    objective, folder = spec.objective, spec.folder
    if objective.method.results_version is None or not (folder.path / "settings.json").is_file():
        return
    recorded = folder.read_settings()
    for name, value in recorded["recipe"].items():
        if objective.in_effect.get(name, value) != value:
            raise SettingsError(
                f"{folder.path} ran with {name} = {value}, and the default is now "
                f"{objective.in_effect[name]}. Raise the method's results_version."
            )
    if recorded.get("method_hash") not in (None, objective.files_hash):
        memo.warn(
            f"The files of {objective.recipe.algorithm} differ from those of its earlier runs in "
            f"{spec.out}, which still count as its own. If the edit changes results, raise the "
            "method's results_version."
        )


def _check_method(spec: RunSpec) -> None:
    recipe, needs, groups = spec.objective.recipe, spec.objective.needs, spec.split.train
    name, backbone = recipe.algorithm, spec.networks.for_checks
    sources = spec.images_a_step // recipe.batch_size
    positives = spec.objective.in_effect.get("positives", "any")
    if positives != "any":
        if len(np.unique(spec.index.domain_ids[np.concatenate(groups)])) == 1:
            raise SettingsError(
                f"--positives {positives} needs two source domains, and there is one."
            )
        if sources == 1 < len(groups):
            raise SettingsError(f"--positives {positives} needs two domains in a step.")
    if sources < needs.sources:
        raise SettingsError(
            f"{name} needs {needs.sources} source domains, and a batch has {sources}."
        )
    if sources < len(groups) and needs.every_source:
        raise SettingsError(
            f"{name} needs every source in every step. Drop --domains-per-step. To save memory, "
            f"{SMALLER_STEP}."
        )
    if recipe.batch_size < needs.batch_size:
        raise SettingsError(f"{name} needs a --batch-size of {needs.batch_size} or more.")
    if needs.anchors and not spec.networks.anchor_backbone:
        backbone.require_layers()
    with torch.random.fork_rng(devices=[]):
        method, backbone = _built_unless_too_large(spec, backbone)
        if recipe.train_only:
            tune_only(copy.deepcopy(backbone), recipe.train_only)
        optimizers = optimizers_of(method, backbone).values()
    parameter_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    optimized = {parameter for group in parameter_groups for parameter in group["params"]}
    if optimized - {*method.parameters(), *backbone.parameters()}:
        raise SettingsError(
            f"{name} optimizes tensors that are no parameter of its own. Register them."
        )
    has_own_norm = any(isinstance(module, nn.BatchNorm1d) for module in method.modules())
    if spec.images_a_step < 2 and (has_own_norm or method.live_batch_norm):
        raise SettingsError(
            f"The batch norm of {name} needs two images a step. Raise --batch-size."
        )
    if recipe.probe_init and not _takes_a_probe(spec, method, backbone):
        raise SettingsError(
            f"--probe-init needs a classifier that is one linear layer, unlike {name}'s, from the "
            "embedding to the classes."
        )


def _takes_a_probe(spec: RunSpec, method: Method, backbone: Backbone) -> bool:
    layer, shape = method.classifier, (len(spec.index.classes), backbone.shapes.width)
    return isinstance(layer, nn.Linear) and layer.weight.shape == shape


def _built_unless_too_large(spec: RunSpec, backbone: Backbone) -> tuple[Method, Backbone]:
    recipe = spec.objective.recipe
    try:
        return built(spec.objective.method, recipe, spec.sizes(backbone), backbone)
    except (MemoryError, RuntimeError) as error:
        if not (is_out_of_memory(error) or "overflow" in str(error)):
            raise
        given = ", ".join(f"{name}={value}" for name, value in spec.objective.departures.items())
        raise SettingsError(
            f"The layers of {recipe.algorithm} are too large for this machine, with {given}."
        ) from error


def _check_cache(cache: Cache) -> None:
    if cache.manifest.size <= _CHECK_WHOLE_UP_TO:
        cache.refuse_if_any(cache.wrong_checksums())
