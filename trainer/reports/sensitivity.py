"""Validation against the value of a numeric setting, among runs that differ in that alone."""

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.recipe import RECIPE_DEFAULTS
from trainer.reports.labels import Description, Labels, description_of, in_common, named
from trainer.reports.methods import place
from trainer.runs.run import Run
from trainer.runs.search import grouped

Points = dict[float, dict[int, float]]  # validation scores by the setting's value, then by seed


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
    for family in grouped(numeric, lambda pool: pool[0].setup_key(setting)):
        by_domain = {}
        for runs in grouped((run for pool in family for run in pool), lambda run: run.split):
            if points := _points(runs, setting):
                by_domain[runs[0].split] = points
        if by_domain:
            rows = [named(description_of(pool[0], published_weights), pool) for pool in family]
            about = in_common(rows)
            traits = {name: words for name, words in about.traits.items() if name != setting}
            yield dataclasses.replace(about, traits=traits), by_domain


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
