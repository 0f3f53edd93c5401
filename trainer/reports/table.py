"""A table of results, before any format: rows of pooled runs, and estimates over seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum

from trainer.recipe import CHOSEN_DOMAINS
from trainer.reports.labels import Description
from trainer.reports.metrics import ACCURACY, BALANCED_ACCURACY, F1, WORST_DOMAIN, Metric
from trainer.reports.sensitivity import Sensitivity
from trainer.runs.run import Run, RunState, WorstClass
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
BALANCED, WORST_CLASS = Column(BALANCED_ACCURACY.title), Column("worst class")
# These test on a part of the images, not on a domain.
TEST_PART_PROTOCOLS = ("official", "all-domains")
SEEN_MARK = "†"
SEEN_NOTE = (
    f"{SEEN_MARK} may be too high: the model that the run started or learnt from trained on a "
    "domain of that name, or does not say on what."
)
_OFFICIAL = {ACCURACY: Column("accuracy"), WORST_DOMAIN: WORST, F1: MACRO_F1}
_WILDS_SETS = ("Camelyon17", "iWildCam")


@dataclass(frozen=True)
class Estimate:
    by_seed: dict[int, float]  # 0 to 1
    classes: tuple[str, ...] = ()  # for the worst class: that of each seed, each once
    is_seen: bool = False  # it takes `SEEN_MARK`

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())

    @property
    def standard_error(self) -> float | None:
        count = len(self.by_seed)
        return statistics.stdev(self.by_seed.values()) / math.sqrt(count) if count > 1 else None


Cells = dict[Column, Estimate]  # only those with a seed


@dataclass(frozen=True)
class Difference:
    """A row less another, paired by seed. The interval and p are corrected for the table's rows."""

    by_seed: dict[int, float]
    domains: list[str]  # that both rows have
    interval: tuple[float, float] | None  # None where no test can be made
    p_value: float | None

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())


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
    label_among_all: str = ""  # before `--rows` left others out
    joins: list[Description] = field(default_factory=list)  # in an overview: its row by dataset
    difference: Difference | None = None

    @property
    def domainbed_rule(self) -> SelectionRule | None:
        return self.search.rule if self.search and self.search.rule in DOMAINBED_RULES else None

    @property
    def all_runs(self) -> list[Run]:
        """With those that lost a search."""
        return self.search.runs if self.search else self.runs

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
    metric: str  # that its runs validated by
    shown: Metric | None  # None for the benchmark's usual columns
    summary: Column  # that rows are compared by
    sources: int  # how many domains each run trained on
    test_domains: list[str]  # the splits that a complete row has
    shared: list[str]  # phrases that hold for every row, or say for which they do
    columns: list[Column]
    rows: list[ReportRow]
    quoted: list[PublishedRow] = field(default_factory=list)  # with no measured row beside them
    unswept: list[str] = field(default_factory=list)  # domains that are in no mean
    sensitivities: list[Sensitivity] = field(default_factory=list)
    against: str | None = None  # the label of the row that differences are from
    is_detail: bool = False  # one column of another table, by test domain
    is_overview: bool = False  # its columns are datasets

    @property
    def compared(self) -> Metric:
        """The metric of its summary."""
        return self.shown or (F1 if self.summary == MACRO_F1 else ACCURACY)

    @property
    def is_one_split(self) -> bool:
        """Whether its columns are the test domains of one set of sources."""
        return self.protocol == CHOSEN_DOMAINS and len(self.test_domains) == 1


class TableLayout:
    """The columns and seeds of a table of these runs."""

    def __init__(self, runs: list[Run], metric: Metric | None = None) -> None:
        self._example = first = runs[0]
        self._asked, self._metric = metric, metric or ACCURACY
        held_out = {run.split for run in runs}
        self.splits, self.unswept = sorted(held_out), list[str]()
        if first.protocol == "leave-one-out":
            # Only a sweep records what is still to come. Any other run may be the first of all.
            if any(run.is_swept for run in runs):
                self.unswept = [name for name in first.domains if name not in held_out]
            self.splits = [name for name in first.domains if name not in self.unswept]
        self._seeds = sorted({run.seed for run in runs})
        self._is_one_split = first.protocol == CHOSEN_DOMAINS and len(self.splits) == 1

    @property
    def summary(self) -> Column:
        if self._example.protocol in TEST_PART_PROTOCOLS:
            usual = F1 if self._example.metric == F1.key else ACCURACY
            return self._official[self._asked or usual]
        return WORST if self._metric is WORST_DOMAIN else MEAN

    @property
    def columns(self) -> list[Column]:
        first = self._example
        of_classes = [BALANCED, WORST_CLASS] if self._shows_classes else []
        if first.protocol in TEST_PART_PROTOCOLS:
            return [*self._official.values(), *of_classes]
        names = first.test_domains if self._is_one_split else self.splits
        has_worst = first.benchmark in _WILDS_SETS and self._metric is ACCURACY
        summaries = [MEAN, WORST] if has_worst else [self.summary]
        return [*(Column(name, is_domain=True) for name in names), *summaries, *of_classes]

    @property
    def _shows_classes(self) -> bool:
        return self._example.is_own_data and self._asked is None

    @property
    def _official(self) -> dict[Metric, Column]:
        if self._asked:
            return {self._asked: _OFFICIAL.get(self._asked, Column(self._asked.title))}
        has_f1 = self._example.metric == F1.key
        return {metric: _OFFICIAL[metric] for metric in _OFFICIAL if metric is not F1 or has_f1}

    def cells(self, runs: list[Run], part: str = "test") -> Cells:
        """Of the `test` or the `val` part."""
        cells = self._of_the_metric(runs, part)
        if self._shows_classes:
            cells |= class_cells(runs, part, len(self.splits))
        if part != "test":
            return cells
        return {
            column: replace(cell, is_seen=self._is_seen(runs, column, cell))
            for column, cell in cells.items()
        }

    def _is_seen(self, runs: list[Run], column: Column, cell: Estimate) -> bool:
        seen = [run for run in runs if run.seen_test_domains and run.seed in cell.by_seed]
        if not column.is_domain:
            return bool(seen)
        if self._is_one_split:
            return any(column.title in run.seen_test_domains for run in seen)
        return any(column.title == run.split for run in seen)

    def _of_the_metric(self, runs: list[Run], part: str) -> Cells:
        first, metric = self._example, self._metric
        if first.protocol in TEST_PART_PROTOCOLS:
            tested = Column(first.test_domain, is_domain=True)
            by_column = {
                column: by_domain(runs, f"{part}_{metric.key}")
                for metric, column in self._official.items()
            }
            return {column: cells[tested] for column, cells in by_column.items() if cells}
        if self._is_one_split and part == "test":
            scores = [(run.seed, *pair) for run in runs for pair in metric.by_domain(run).items()]
            return _with_summaries(scores, len(first.test_domains))
        validated = f"val_{self._asked.key if self._asked else first.metric}"
        found = [
            (run, metric.of(run) if part == "test" else run.scores.get(validated)) for run in runs
        ]
        scores = [(run.seed, run.split, score) for run, score in found if score is not None]
        return _with_summaries(scores, len(self.splits))

    def gaps(self, runs: list[Run]) -> list[Gap]:
        """Where several runs share a place, the furthest along counts."""
        furthest_last = sorted(runs, key=lambda run: self._state(run).rank, reverse=True)
        states = {(run.split, run.seed): self._state(run) for run in furthest_last}
        places = [
            Gap(split, seed, states.get((split, seed), RunState.ABSENT))
            for split in self.splits
            for seed in self._seeds
        ]
        return [gap for gap in places if gap.state is not RunState.FINISHED]

    def _state(self, run: Run) -> RunState:
        lacks_score = run.is_finished and self._metric.of(run) is None
        return RunState.UNRECORDED if lacks_score else run.state


def domain_columns(run: Run) -> list[Column]:
    if run.protocol == "leave-one-out":
        return TableLayout([run]).columns
    return [Column(run.test_domain, is_domain=True)]


def by_domain(runs: list[Run], name: str) -> Cells:
    scores = [(run.seed, run.test_domain, run.scores[name]) for run in runs if name in run.scores]
    return _with_summaries(scores, len(runs[0].domains) if runs else 0)


def class_cells(runs: list[Run], part: str, complete: int) -> Cells:
    """A seed's mean balanced accuracy, and its lowest recall, once it has `complete` runs."""
    key = f"{part}_{BALANCED_ACCURACY.key}"
    scored = [run for run in runs if key in run.scores and part in run.worst_classes]
    means = _with_summaries([(run.seed, run.split, run.scores[key]) for run in scored], complete)
    if MEAN not in means:
        return {}
    worst: dict[int, WorstClass] = {
        seed: min(run.worst_classes[part] for run in scored if run.seed == seed)
        for seed in means[MEAN].by_seed
    }
    names = tuple(dict.fromkeys(name for _, name in worst.values()))
    recalls = {seed: recall for seed, (recall, _) in worst.items()}
    return {BALANCED: means[MEAN], WORST_CLASS: Estimate(recalls, names)}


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
