"""How long a run is where nothing says: on a user's own data, and for a part of a network."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from featcache.cache.reader import Cache
from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.index import PARTS, Index
from featcache.datasets.own_split import TEST, VALIDATION, marks_of
from trainer.config.objective import Objective, resolve_objective, unused_settings
from trainer.config.settings import TrainSettings
from trainer.config.warnings import USUAL_SOURCES
from trainer.data.labels import NO_LABEL
from trainer.data.splits import OFFICIAL, VALIDATION_SHARE
from trainer.recipe import Recipe

_FEWEST_PASSES = 2  # a tiny source's stored views may shorten a run, but not below this
_ROUND_STEPS = 10
_WARMUP_SHARE = 0.1
_SURE_SHARE = 0.5  # of a domain trains under any seed, unless its groups are very large


class _Length(NamedTuple):
    passes: int  # over a source of the mean size
    fewest_steps: int
    largest_batch: int
    validations: int


_WHOLE_NETWORK = _Length(passes=20, fewest_steps=100, largest_batch=32, validations=10)
_FROM_A_PROBE = _Length(passes=5, fewest_steps=60, largest_batch=16, validations=5)


def with_fitted_length(
    settings: TrainSettings, index: Index, cache: Cache | None, *, is_own_data: bool
) -> TrainSettings:
    """What was not given follows from the dataset and not from a split, so that the runs of all
    seeds and held-out domains have one recipe, and compare step by step."""
    objective = resolve_objective(settings, index.benchmark)
    recipe, given = objective.recipe, settings.as_mapping()
    if not (is_own_data or recipe.is_partial):
        return settings
    fitted = _fitted(settings, objective, index, cache, is_own_data)
    unused = unused_settings(fitted | given, index.benchmark)
    changes: dict[str, Any] = {
        name: value
        for name, value in fitted.items()
        if name not in given and name not in unused and value != getattr(recipe, name)
    }
    return dataclasses.replace(settings, **changes)


def _fitted(
    settings: TrainSettings,
    objective: Objective,
    index: Index,
    cache: Cache | None,
    is_own_data: bool,
) -> dict[str, int]:
    recipe = objective.recipe
    length = _FROM_A_PROBE if recipe.is_partial else _WHOLE_NETWORK
    sizes = _domain_sizes(settings, recipe, index, is_own_data)
    mean, smallest = (1 - VALIDATION_SHARE) * float(np.mean(sizes)), min(sizes)
    batch_size = settings.batch_size or _batch_size(objective, length, mean, smallest)
    fitted = {"batch_size": batch_size}
    sources = max(1, len(sizes) - 1)
    in_a_step = recipe.domains_per_step or sources
    takes_all = objective.needs.every_source or recipe.domains_per_step
    if is_own_data and sources > USUAL_SOURCES and not takes_all:
        in_a_step = fitted["domains_per_step"] = USUAL_SOURCES
    # The images that a step draws from one source, on average.
    draws = batch_size * min(1, in_a_step / sources)

    steps = max(length.fewest_steps, _rounded(length.passes * mean / draws))
    # A method of several stages may take a multiple of the usual length.
    steps *= max(1, objective.method.recipe_defaults.get("steps", 0) // Recipe.steps)
    if cache and cache.identity.views and (limit := objective.needs.reuse_limit):
        most = math.floor(limit * cache.identity.views * _SURE_SHARE * smallest / draws)
        steps = min(steps, max(most, math.ceil(_FEWEST_PASSES * mean / draws)))
    steps = settings.steps or min(steps, recipe.steps)

    if settings.epochs:  # which gives each run its own steps, and validations to suit
        steps = math.floor(settings.epochs * mean / draws)
    else:
        fitted["steps"] = steps
        fitted["eval_every"] = min(recipe.eval_every, max(1, steps // length.validations))
    if recipe.is_partial or settings.init:  # Adam's first steps would undo a fitted classifier
        fitted["warmup"] = recipe.warmup or math.floor(_WARMUP_SHARE * steps)
    if is_own_data and steps < Recipe.steps:
        for name in objective.method.step_options:
            fitted[name] = getattr(recipe.config, name) * steps // Recipe.steps
    return fitted


def _domain_sizes(
    settings: TrainSettings, recipe: Recipe, index: Index, is_own_data: bool
) -> list[float]:
    """Of the images that can train. With a teacher, those without a label do."""
    trains = np.full(len(index), True) if settings.teacher else index.labels != NO_LABEL
    if index.parts is not None and settings.protocol in (None, OFFICIAL):
        trains &= index.parts == PARTS.index("train")
    elif is_own_data:
        trains &= ~np.isin(marks_of(index), (VALIDATION, TEST))
    counts = np.bincount(index.domain_ids[trains]) * (1 if settings.teacher else recipe.label_ratio)
    if index.benchmark and CATALOGUE[index.benchmark].pooled_batches:
        counts = counts.sum(keepdims=True)
    return [max(1.0, float(count)) for count in counts if count] or [1.0]


def _batch_size(objective: Objective, length: _Length, mean: float, smallest: float) -> int:
    """A power of two: some four steps a pass, and little more than the smallest source has."""
    usual = objective.recipe.batch_size
    if "batch_size" in objective.method.recipe_defaults:
        return usual
    fitting = min(max(8, mean / 4), max(4, smallest), length.largest_batch)
    return min(usual, max(2 ** int(math.log2(fitting)), objective.needs.batch_size))


def _rounded(steps: float) -> int:
    """Up, to equal segments."""
    return _ROUND_STEPS * math.ceil(round(steps) / _ROUND_STEPS)
