"""A table of results, before any format: rows of pooled runs, and estimates over seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from trainer.recipe import CHOSEN_DOMAINS
from trainer.reports.labels import Description
from trainer.runs.run import Run, RunState
from trainer.runs.search import DOMAINBED_RULES, Pick, Search, SelectionRule


class ScoreKind(StrEnum):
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
    state: RunState


@dataclass(frozen=True)
class PublishedRow:
    """A row of the paper, under its name there."""

    label: str
    published: dict[Column, float]  # in percent
    caveats: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ReportRow:
    label: str = ""  # given once all rows are known
    description: Description
    runs: list[Run]
    figures: dict[ScoreKind, Cells]
    gaps: list[Gap] = field(default_factory=list)
    in_paper: PublishedRow | None = None  # the row that has the same settings
    search: Search | None = None  # if the row is of a search's winners
    picks: list[Pick] = field(default_factory=list)
    chosen: dict[str, str] | None = None  # those in words, for each held-out domain

    @property
    def domainbed_rule(self) -> SelectionRule | None:
        return self.search.rule if self.search and self.search.rule in DOMAINBED_RULES else None

    @property
    def published(self) -> dict[Column, float]:
        return self.in_paper.published if self.in_paper else {}

    @property
    def caveats(self) -> tuple[str, ...]:
        return self.in_paper.caveats if self.in_paper else ()

    @property
    def held_out(self) -> Cells | None:
        """None where the held-out scores are withheld."""
        return self.figures.get(ScoreKind.MEASURED, self.figures.get(ScoreKind.ORACLE))


@dataclass(frozen=True, kw_only=True)
class ReportTable:
    dataset: str
    protocol: str
    metric: str
    sources: int  # how many domains each run trained on
    test_domains: list[str]  # the splits that a complete row has
    shared: list[str]  # phrases that hold for every row, or say for which they do
    columns: list[Column]
    rows: list[ReportRow]
    quoted: list[PublishedRow] = field(default_factory=list)  # with no measured row beside them
    is_detail: bool = False  # one column of another table, by test domain
    is_overview: bool = False  # its columns are datasets

    @property
    def is_one_split(self) -> bool:
        """Whether its columns are the test domains of one set of sources."""
        return self.protocol == CHOSEN_DOMAINS and len(self.test_domains) == 1


class TableLayout:
    """The columns and seeds of a table of these runs."""

    def __init__(self, runs: list[Run]) -> None:
        self._example = first = runs[0]
        is_each = first.protocol == "leave-one-out"
        self.splits = first.domains if is_each else sorted({run.split for run in runs})
        self._seeds = sorted({run.seed for run in runs})
        self._is_one_split = first.protocol == CHOSEN_DOMAINS and len(self.splits) == 1

    @property
    def columns(self) -> list[Column]:
        first = self._example
        if first.protocol == "official":
            has_f1 = first.metric == "macro_f1"
            return [column for column in _OFFICIAL if column != MACRO_F1 or has_f1]
        names = first.test_domains if self._is_one_split else self.splits
        summaries = [MEAN, WORST] if first.benchmark in _WILDS_SETS else [MEAN]
        return [*(Column(name, is_domain=True) for name in names), *summaries]

    def cells(self, runs: list[Run], part: str = "test") -> Cells:
        """Of the `test` or the `val` part."""
        first = self._example
        if first.protocol == "official":
            tested = Column(first.test_domain, is_domain=True)
            by_column = {
                column: by_domain(runs, f"{part}_{_OFFICIAL[column]}") for column in self.columns
            }
            return {column: cells[tested] for column, cells in by_column.items() if cells}
        if self._is_one_split and part == "test":
            scores = [(run.seed, *pair) for run in runs for pair in run.test_by_domain.items()]
            return _with_summaries(scores, len(first.test_domains))
        name = "test_accuracy" if part == "test" else f"val_{first.metric}"
        scores = [(run.seed, run.split, run.scores[name]) for run in runs if name in run.scores]
        return _with_summaries(scores, len(self.splits))

    def gaps(self, runs: list[Run]) -> list[Gap]:
        """Where several runs share a place, the furthest along counts."""
        furthest_last = sorted(runs, key=lambda run: run.state.rank, reverse=True)
        states = {(run.split, run.seed): run.state for run in furthest_last}
        places = [
            Gap(split, seed, states.get((split, seed), RunState.ABSENT))
            for split in self.splits
            for seed in self._seeds
        ]
        return [gap for gap in places if gap.state is not RunState.FINISHED]


def domain_columns(run: Run) -> list[Column]:
    if run.protocol == "leave-one-out":
        return TableLayout([run]).columns
    return [Column(run.test_domain, is_domain=True)]


def by_domain(runs: list[Run], name: str) -> Cells:
    scores = [(run.seed, run.test_domain, run.scores[name]) for run in runs if name in run.scores]
    return _with_summaries(scores, len(runs[0].domains) if runs else 0)


def _with_summaries(scores: Iterable[tuple[int, str, float]], complete: int) -> Cells:
    """From seeds, columns and values. A seed has a mean once it has `complete` columns."""
    by_seed: dict[int, dict[Column, float]] = defaultdict(dict)
    for seed, title, value in scores:
        by_seed[seed][Column(title, is_domain=True)] = value
    by_column: dict[Column, dict[int, float]] = defaultdict(dict)
    for seed, values in sorted(by_seed.items()):
        if len(values) == complete:  # a mean of the easy domains alone would flatter
            values |= {MEAN: statistics.fmean(values.values()), WORST: min(values.values())}
        for column, value in values.items():
            by_column[column][seed] = value
    return {column: Estimate(values) for column, values in by_column.items()}
