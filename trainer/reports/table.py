"""A table of results, before any format: rows of pooled runs, and estimates over seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from trainer.recipe import CHOSEN_DOMAINS
from trainer.reports.labels import Description
from trainer.runs.rules import Pick, Search
from trainer.runs.run import Run, State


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
    as_domainbed: bool = False  # whose deviation divides by n, not n - 1

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())

    @property
    def standard_error(self) -> float | None:
        count = len(self.by_seed)
        deviation = statistics.pstdev if self.as_domainbed else statistics.stdev
        return deviation(self.by_seed.values()) / math.sqrt(count) if count > 1 else None


Cells = dict[Column, Estimate]  # only those with a seed


@dataclass(frozen=True)
class Gap:
    test_domain: str
    seed: int
    state: State


@dataclass(frozen=True)
class Quoted:
    """A published row, under the paper's name for it."""

    label: str
    published: dict[Column, float]  # in percent
    caveats: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Row:
    label: str = ""  # given once all rows are known
    description: Description
    runs: list[Run]
    figures: dict[Source, Cells]
    gaps: list[Gap] = field(default_factory=list)
    in_paper: Quoted | None = None  # the row that has the same settings
    chosen: dict[str, str] | None = None  # a search's row: its choice for each held-out domain
    search: Search | None = None  # if it is under one of DomainBed's rules
    picks: list[Pick] = field(default_factory=list)

    @property
    def published(self) -> dict[Column, float]:
        return self.in_paper.published if self.in_paper else {}

    @property
    def caveats(self) -> tuple[str, ...]:
        return self.in_paper.caveats if self.in_paper else ()

    @property
    def held_out(self) -> Cells | None:
        """None where the held-out scores are withheld."""
        return self.figures.get(Source.MEASURED, self.figures.get(Source.ORACLE))


@dataclass(frozen=True, kw_only=True)
class Table:
    dataset: str
    protocol: str
    metric: str
    sources: int  # how many domains each run trained on
    test_domains: list[str]  # the splits that a complete row has
    shared: list[str]  # phrases that hold for every row, or say for which they do
    columns: list[Column]
    rows: list[Row]
    quoted: list[Quoted] = field(default_factory=list)  # with no measured row beside them
    is_detail: bool = False  # one column of another table, by test domain
    is_overview: bool = False  # its columns are datasets

    @property
    def is_one_split(self) -> bool:
        """Whether its columns are the test domains of one set of sources."""
        return self.protocol == CHOSEN_DOMAINS and len(self.test_domains) == 1


class Layout:
    """The columns of a table of these runs."""

    def __init__(self, runs: list[Run]) -> None:
        self._example = first = runs[0]
        self._protocol = first.setup["protocol"]
        is_each = self._protocol == "leave-one-out"
        self.splits = first.domains if is_each else sorted({run.split for run in runs})
        self._is_one_split = self._protocol == CHOSEN_DOMAINS and len(self.splits) == 1

    @property
    def columns(self) -> list[Column]:
        first = self._example
        if self._protocol == "official":
            return [it for it in _OFFICIAL if it != MACRO_F1 or first.setup["metric"] == "macro_f1"]
        names = first.test_domains if self._is_one_split else self.splits
        has_worst = first.benchmark in _WILDS_SETS
        return [*(Column(name, is_domain=True) for name in names), MEAN, *[WORST] * has_worst]

    def cells(self, runs: list[Run], part: str = "test") -> Cells:
        """Of the `test` or the `val` part."""
        first = self._example
        if self._protocol == "official":
            tested = Column(first.test_domain, is_domain=True)
            scores = {it: by_domain(runs, f"{part}_{_OFFICIAL[it]}") for it in self.columns}
            return {column: cells[tested] for column, cells in scores.items() if cells}
        if self._is_one_split and part == "test":
            each = ((run.seed, *pair) for run in runs for pair in run.test_by_domain.items())
            return _with_summaries(each, len(first.test_domains))
        score = "test_accuracy" if part == "test" else f"val_{first.setup['metric']}"
        each = ((run.seed, run.split, run.scores[score]) for run in runs if score in run.scores)
        return _with_summaries(each, len(self.splits))

    def gaps(self, runs: list[Run], seeds: list[int]) -> list[Gap]:
        """Where several runs share a place, the furthest along counts."""
        in_order = sorted(runs, key=lambda run: -list(State).index(run.state))
        states = {(run.split, run.seed): run.state for run in in_order}
        return [
            Gap(split, seed, state)
            for split in self.splits
            for seed in seeds
            if (state := states.get((split, seed), State.ABSENT)) is not State.FINISHED
        ]


def domain_columns(run: Run) -> list[Column]:
    if run.setup["protocol"] == "leave-one-out":
        return Layout([run]).columns
    return [Column(run.test_domain, is_domain=True)]


def by_domain(runs: list[Run], score: str) -> Cells:
    each = ((run.seed, run.test_domain, run.scores[score]) for run in runs if score in run.scores)
    return _with_summaries(each, len(runs[0].domains) if runs else 0)


def _with_summaries(scores: Iterable[tuple[int, str, float]], complete: int) -> Cells:
    """From seeds, columns and values. A seed has a mean once it has `complete` columns."""
    by_seed: dict[int, dict[Column, float]] = defaultdict(dict)
    for seed, title, value in scores:
        by_seed[seed][Column(title, is_domain=True)] = value
    values: dict[Column, dict[int, float]] = defaultdict(dict)
    for seed, its in sorted(by_seed.items()):
        if len(its) == complete:  # a mean of the easy domains alone would flatter
            its |= {MEAN: statistics.fmean(its.values()), WORST: min(its.values())}
        for column, value in its.items():
            values[column][seed] = value
    return {column: Estimate(its) for column, its in values.items()}
