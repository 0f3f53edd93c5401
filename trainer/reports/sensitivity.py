"""Validation against the value of a numeric setting, among runs that differ in that alone."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainer.recipe import RECIPE_DEFAULTS
from trainer.reports.labels import Description, Labels, description_of, in_common, named
from trainer.reports.methods import place
from trainer.runs.folder import RunError, RunFolder
from trainer.runs.run import Run
from trainer.runs.search import Pool, grouped

Points = dict[float, dict[int, float]]  # validation scores by the setting's value, then by seed

# Each value of these has a cache of its own.
_OF_THE_CACHE = ("image_size", "tune_last")
# On own data and for a part of a network, those of `_FITTED` that were not given follow these.
_OF_THE_LENGTH = ("steps", "epochs", "batch_size", "domains_per_step", "label_ratio")
_FITTED = ("steps", "batch_size", "eval_every", "warmup")


@dataclass(frozen=True)
class Sensitivity:
    """Held-out domains stay apart, since the other runs validate on this one."""

    setting: str
    lines: dict[str, dict[str, Points]]  # by label, then by held-out domain


def sensitivities(runs: list[Run], published_weights: Collection[str]) -> list[Sensitivity]:
    finished = [run for run in runs if run.is_finished]
    pools = sorted(grouped(finished, Run.setup_key), key=lambda pool: place(pool[0]))
    found = []
    for setting in sorted({name for pool in pools for name in pool[0].setup}):
        lines = list(_lines(setting, pools, published_weights))
        if lines:
            labels = Labels([about for about, _ in lines]).labels
            by_label = {label: line for label, (_, line) in zip(labels, lines, strict=True)}
            found.append(Sensitivity(setting, by_label))
    return found


def _lines(
    setting: str, pools: list[list[Run]], published_weights: Collection[str]
) -> Iterator[tuple[Description, dict[str, Points]]]:
    numeric = [pool for pool in pools if type(_value(pool[0], setting)) in (int, float)]
    for family in _families(numeric, setting):
        by_domain = {}
        for runs in grouped((run for pool in family for run in pool), lambda run: run.split):
            if points := _points(runs, setting):
                by_domain[runs[0].split] = points
        if by_domain:
            rows = [named(description_of(pool[0], published_weights), pool) for pool in family]
            about = in_common(rows)
            traits = {name: words for name, words in about.traits.items() if name != setting}
            yield dataclasses.replace(about, traits=traits), by_domain


def _families(pools: list[Pool], setting: str) -> Iterator[list[Pool]]:
    """Pools that differ only in the setting, and in what follows from it."""
    for family in grouped(pools, lambda pool: _all_else(pool[0], setting)):
        if len({_value(pool[0], setting) for pool in family}) == len(family):
            yield family
        else:  # some value has two caches
            yield from grouped(family, lambda pool: pool[0].setup_key(setting))


def _all_else(run: Run, setting: str) -> object:
    if setting in _OF_THE_CACHE:
        return run.setup_key(setting, "cache_identity"), run.cache_size
    is_fitted = run.is_own_data or run.setup.get("tune_last") or run.setup.get("lora")
    if setting in _OF_THE_LENGTH and is_fitted:
        with suppress(RunError, KeyError, TypeError):
            given = RunFolder(run.path).read_settings()["given"]
            return run.setup_key(setting, *(name for name in _FITTED if name not in given))
    return run.setup_key(setting)


def _points(runs: list[Run], setting: str) -> Points:
    """A seed draws its own validation images, so only seeds that every value has compare."""
    scores: Points = {}
    for run in runs:
        scores.setdefault(_value(run, setting), {})[run.seed] = run.validation_score
    seeds = sorted(set.intersection(*map(set, scores.values())))
    if len(scores) < 2 or not seeds:
        return {}
    return {value: {seed: scores[value][seed] for seed in seeds} for value in sorted(scores)}


def _value(run: Run, setting: str) -> Any:
    """A record leaves out some settings at their defaults, such as a weight decay of 0."""
    return run.setup.get(setting, RECIPE_DEFAULTS.get(setting))
