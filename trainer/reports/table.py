"""A table of results, before any format: rows of pooled runs, and estimates over seeds."""

import math
import statistics
from dataclasses import dataclass, field
from enum import StrEnum

from trainer.reports.run import Run, State


class Summary(StrEnum):
    """The columns that are no held-out domain."""

    MEAN = "mean"
    WORST = "worst domain"
    ACCURACY = "accuracy"
    MACRO_F1 = "macro F1"


@dataclass(frozen=True)
class Column:
    title: str
    is_domain: bool = False  # a user's domain may well be called "mean"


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


@dataclass(frozen=True)
class Gap:
    test_domain: str
    seed: int
    state: State


@dataclass(frozen=True, kw_only=True)
class Row:
    label: str
    runs: list[Run]
    cells: dict[Column, Estimate]  # only those with a seed
    gaps: list[Gap] = field(default_factory=list)
    published: dict[Column, float] = field(default_factory=dict)  # in percent
    chosen: dict[str, str] | None = None  # a search's row: its choice for each held-out domain

    @property
    def seeds(self) -> int:
        return max((len(cell.by_seed) for cell in self.cells.values()), default=0)


@dataclass(frozen=True, kw_only=True)
class Table:
    dataset: str
    protocol: str
    metric: str
    test_domains: list[str]
    shared: list[str]  # phrases that hold for every row
    columns: list[Column]
    rows: list[Row]
