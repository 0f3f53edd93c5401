"""A table of results, before any format: rows of pooled runs, and estimates over seeds."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum

from trainer.runs.run import Run, State
from trainer.runs.search import grouped


class Source(StrEnum):
    """What a line of figures is. A search's candidates have no measured one."""

    MEASURED = "measured"
    VALIDATION = "validation"
    ORACLE = "oracle"


@dataclass(frozen=True)
class Column:
    title: str
    is_domain: bool = False  # a user's domain may well be called "mean"


MEAN, WORST, MACRO_F1 = Column("mean"), Column("worst domain"), Column("macro F1")
_OFFICIAL = {Column("accuracy"): "accuracy", WORST: "worst_domain_accuracy", MACRO_F1: "macro_f1"}
_WILDS_SETS = ("Camelyon17", "iWildCam")


@dataclass(frozen=True)
class Estimate:
    by_seed: dict[int, float]  # 0 to 1

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())

    @property
    def standard_error(self) -> float | None:
        count = len(self.by_seed)
        return statistics.stdev(self.by_seed.values()) / math.sqrt(count) if count > 1 else None


Cells = dict[Column, Estimate]  # only those with a seed


@dataclass(frozen=True)
class Gap:
    test_domain: str
    seed: int
    state: State


@dataclass(frozen=True, kw_only=True)
class Row:
    label: str
    runs: list[Run]
    figures: dict[Source, Cells]
    gaps: list[Gap] = field(default_factory=list)
    published: dict[Column, float] = field(default_factory=dict)  # in percent
    chosen: dict[str, str] | None = None  # a search's row: its choice for each held-out domain

    @property
    def held_out(self) -> Cells | None:
        """None where the held-out scores are withheld."""
        return self.figures.get(Source.MEASURED, self.figures.get(Source.ORACLE))


@dataclass(frozen=True, kw_only=True)
class Table:
    dataset: str
    protocol: str
    metric: str
    test_domains: list[str]
    shared: list[str]  # phrases that hold for every row
    columns: list[Column]
    rows: list[Row]


def held_out_by(run: Run) -> list[str]:
    """What a complete row of such runs holds out."""
    return run.domains if run.setup["protocol"] == "leave-one-out" else [run.test_domain]


def columns_of(run: Run) -> list[Column]:
    if run.setup["protocol"] == "official":
        return [it for it in _OFFICIAL if it != MACRO_F1 or run.setup["metric"] == "macro_f1"]
    return domain_columns(run)


def domain_columns(run: Run) -> list[Column]:
    domains = [Column(domain, is_domain=True) for domain in held_out_by(run)]
    if run.setup["protocol"] != "leave-one-out":
        return domains
    return [*domains, MEAN, WORST] if run.benchmark in _WILDS_SETS else [*domains, MEAN]


def cells_of(runs: list[Run], example: Run, part: str = "test") -> Cells:
    """Of the `test` or the `val` part, for the columns of a table of runs such as `example`."""
    if example.setup["protocol"] == "official":
        tested = Column(example.test_domain, is_domain=True)
        scores = {it: by_domain(runs, f"{part}_{_OFFICIAL[it]}") for it in columns_of(example)}
        return {column: cells[tested] for column, cells in scores.items() if cells}
    return by_domain(runs, "test_accuracy" if part == "test" else f"val_{example.setup['metric']}")


def by_domain(runs: list[Run], score: str) -> Cells:
    values: dict[Column, dict[int, float]] = defaultdict(dict)
    scored = sorted((run for run in runs if score in run.scores), key=lambda run: run.seed)
    for of_seed in grouped(scored, lambda run: run.seed):
        first = of_seed[0]
        scores = {Column(run.test_domain, is_domain=True): run.scores[score] for run in of_seed}
        if len(scores) == len(first.domains):  # a mean of the easy domains alone would flatter
            scores |= {MEAN: statistics.fmean(scores.values()), WORST: min(scores.values())}
        for column, value in scores.items():
            values[column][first.seed] = value
    return {column: Estimate(by_seed) for column, by_seed in values.items()}


def gaps(runs: list[Run], seeds: list[int]) -> list[Gap]:
    states = {(run.test_domain, run.seed): run.state for run in runs}
    return [
        Gap(domain, seed, state)
        for domain in held_out_by(runs[0])
        for seed in seeds
        if (state := states.get((domain, seed), State.ABSENT)) is not State.FINISHED
    ]
