"""Each row's difference from one of them, with a paired t-test over seeds.

A seed draws the splits of all its runs, so its domains are not independent: each seed gives one
difference. Bonferroni's correction serves the interval and the p-value alike, so they agree.
"""

import dataclasses
import logging
import statistics
from collections.abc import Sequence

from featcache.errors import SettingsError, first_few, one_line
from trainer.reports.labels import Description
from trainer.reports.picking import Called, matching, method_names, no_such_row
from trainer.reports.table import WORST, Cells, Column, Difference, ReportRow, ReportTable

log = logging.getLogger(__name__)

LEVEL = 0.05  # the chance that any row of a table is called different when none is
_ROUNDING = 1e-12

Paired = tuple[dict[int, float], list[str]]  # the differences by seed, and their domains


def called(row: ReportRow) -> Called:
    about = row.description
    methods = (about.method, *method_names(about.example.algorithm)) if about.method else ()
    return Called(row.label, tuple(filter(None, [row.label_among_all, about.name])), methods)


def called_in(tables: list[ReportTable]) -> list[Called]:
    return [called(row) for table in tables if not table.is_overview for row in table.rows]


def compared(tables: list[ReportTable], against: str) -> list[ReportTable]:
    """A table that lacks the row stays as it is. Overviews come last, and follow the others."""
    every = called_in(tables)
    if not matching(against, every):
        raise no_such_row("--against", against, every)
    results, baselines = [], list[Description]()
    for table in tables:
        if table.is_overview:
            meant = [row for row in table.rows if any(part in baselines for part in row.joins)]
            baseline = meant[0] if len(meant) == 1 else None
        elif baseline := _baseline(table, against):
            baselines.append(baseline.description)
        if baseline is None:
            log.warning(one_line(f"A table of {table.dataset} has no row {against} to compare to."))
        results.append(_with_differences(table, baseline) if baseline else table)
    return results


def _baseline(table: ReportTable, against: str) -> ReportRow | None:
    meant = [table.rows[place] for place in matching(against, list(map(called, table.rows)))]
    scored = [row for row in meant if row.held_out is not None]
    if meant and not scored:
        raise SettingsError(
            f"--against: {meant[0].label!r} is a search's candidate, whose held-out scores are "
            "withheld. Name the row that the search chose."
        )
    if len(scored) > 1:
        labels = first_few([row.label for row in scored])
        raise SettingsError(f"--against {against!r} fits several rows. Name one of:\n{labels}")
    return scored[0] if scored else None


def _with_differences(table: ReportTable, baseline: ReportRow) -> ReportTable:
    others = [{} if row is baseline else row.held_out or {} for row in table.rows]
    found = differences(others, baseline.held_out or {}, table.columns, table.summary)
    rows = [
        dataclasses.replace(row, difference=difference)
        for row, difference in zip(table.rows, found, strict=True)
    ]
    return dataclasses.replace(table, rows=rows, against=baseline.label)


def differences(
    rows: Sequence[Cells], baseline: Cells, columns: list[Column], summary: Column
) -> list[Difference | None]:
    """None for a row that shares no seed with the baseline."""
    pairs = [_paired(row, baseline, columns, summary) for row in rows]
    tests = sum(bool(by_seed) for by_seed, _ in pairs)
    return [_tested(by_seed, domains, tests) if by_seed else None for by_seed, domains in pairs]


def _paired(row: Cells, baseline: Cells, columns: list[Column], summary: Column) -> Paired:
    """A seed counts once both rows have it on every domain that they share."""
    domains = [column for column in columns if column.is_domain] or [summary]
    seeds = {
        column: row[column].by_seed.keys() & baseline[column].by_seed.keys()
        for column in domains
        if column in row and column in baseline
    }
    shared = [column for column in seeds if seeds[column]]
    complete = set.intersection(*(seeds[column] for column in shared)) if shared else set()

    def score(cells: Cells, seed: int) -> float:
        scores = [cells[column].by_seed[seed] for column in shared]
        return min(scores) if summary == WORST else statistics.fmean(scores)

    by_seed = {seed: score(row, seed) - score(baseline, seed) for seed in sorted(complete)}
    return by_seed, [column.title for column in shared if column.is_domain]


def _tested(by_seed: dict[int, float], domains: list[str], tests: int) -> Difference:
    from scipy import stats  # slow to import

    values = list(by_seed.values())
    # Counts of images can tie by chance, and a spread of 0 would make any gap certain.
    if max(values) - min(values) < _ROUNDING:
        return Difference(by_seed, domains, None, None)
    test = stats.ttest_1samp(values, 0)
    low, high = test.confidence_interval(1 - LEVEL / tests)
    p_value = min(1.0, tests * float(test.pvalue))
    return Difference(by_seed, domains, (float(low), float(high)), p_value)
