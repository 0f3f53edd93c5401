"""Several datasets side by side, each by its mean over held-out domains."""

import dataclasses
import statistics

from featcache.datasets.catalogue import CATALOGUE
from trainer.reports.labels import Description, Labels
from trainer.reports.metrics import BALANCED_ACCURACY
from trainer.reports.mixed_files import mixed_files
from trainer.reports.table import (
    MEAN,
    TEST_PART_PROTOCOLS,
    Cells,
    Column,
    Estimate,
    PublishedRow,
    ReportRow,
    ReportTable,
    ScoreKind,
)
from trainer.runs.search import grouped

Across = dict[Column, ReportRow]  # one method, by dataset


def overviews(tables: list[ReportTable]) -> list[ReportTable]:
    """One for each protocol under which some row ran on two datasets or more."""
    whole = [
        table
        for table in tables
        if table.protocol not in TEST_PART_PROTOCOLS and not table.is_detail
    ]
    groups = grouped(whole, _kind)
    made = [_overview(sorted(group, key=_as_in_papers)) for group in groups]
    return [table for table in made if table]


def _kind(table: ReportTable) -> tuple[int | None, bool]:
    """The grouped split tests on other images than DomainBed's, and one dataset may have both."""
    is_grouped = table.metric == BALANCED_ACCURACY.key
    return None if table.protocol == "leave-one-out" else table.sources, is_grouped


def _as_in_papers(table: ReportTable) -> int:
    return [*CATALOGUE, table.dataset].index(table.dataset)


def _overview(tables: list[ReportTable]) -> ReportTable | None:
    by_column = {Column(table.dataset, is_domain=True): table for table in tables}
    matched = _matched(by_column)
    if not any(len(across) > 1 for across in matched):
        return None
    described = [_merged(across) for across in matched]
    labels, summary = Labels(described), tables[0].summary
    rows = [
        ReportRow(
            label=label,
            joins=[row.description for row in across.values()],
            description=about,
            runs=[run for row in across.values() for run in row.runs],
            figures=_figures(across, len(tables), summary),
            in_paper=_in_paper(across, len(tables), summary),
            search=next(iter(across.values())).search,
            picks=[pick for row in across.values() for pick in row.picks],
        )
        for across, about, label in zip(matched, described, labels.labels, strict=True)
    ]
    pairs = [(column, row) for column, table in by_column.items() for row in table.quoted]
    by_label = grouped(pairs, lambda pair: pair[1].label)
    quoted = [_joined(dict(group), len(tables), summary) for group in by_label]
    return dataclasses.replace(
        tables[0],
        dataset=" + ".join(table.dataset for table in tables),
        test_domains=[],
        shared=[*labels.shared, *mixed_files(rows)],
        columns=[*by_column, MEAN],
        rows=rows,
        quoted=quoted,
        summary=MEAN,
        unswept=[f"{name} of {table.dataset}" for table in tables for name in table.unswept],
        sensitivities=[],
        is_overview=True,
    )


def _matched(tables: dict[Column, ReportTable]) -> list[Across]:
    matched: list[Across] = []
    for column, table in tables.items():
        rows = [row for row in table.rows if ScoreKind.VALIDATION not in row.figures]
        for row in rows:
            about = row.description
            rivals = [other for other in rows if other.label != row.label]
            # Rows that read alike match first.
            fitting = [
                across
                for across in matched
                if column not in across
                and all(_agree(about, other.description) for other in across.values())
                and not any(_reads_alike(rival, across) for rival in rivals)
            ]
            if fitting:
                max(fitting, key=lambda across: _reads_alike(row, across))[column] = row
            else:
                matched.append({column: row})
    return matched


def _reads_alike(row: ReportRow, across: Across) -> bool:
    first, second = (
        dataclasses.replace(about, name=None) for about in (_merged(across), row.description)
    )
    return first.label() == second.label()


def _agree(first: Description, second: Description) -> bool:
    """A value may be one benchmark's default, and so unsaid, and a departure on another."""
    setups = first.example.setup, second.example.setup
    # A title may be that of other code, and a sweep may have named the row on one dataset only.
    is_same_code = not first.method or setups[0]["algorithm"] == setups[1]["algorithm"]
    is_same_name = first.name == second.name or None in (first.name, second.name)
    return (
        first.method == second.method
        and is_same_code
        and is_same_name
        and all(
            first.traits.get(name) == second.traits.get(name)
            or (name in setups[0] and setups[0][name] == setups[1].get(name))
            for name in first.traits | second.traits
        )
    )


def _merged(across: Across) -> Description:
    every = [row.description for row in across.values()]
    traits = {name: words for about in every for name, words in about.traits.items()}
    return dataclasses.replace(max(every, key=lambda about: bool(about.name)), traits=traits)


def _figures(across: Across, datasets: int, summary: Column) -> dict[ScoreKind, Cells]:
    (kind,) = next(iter(across.values())).figures
    lines = {column: row.figures[kind] for column, row in across.items()}
    cells = {column: line[summary] for column, line in lines.items() if summary in line}
    every = list(cells.values())
    if len(every) == datasets:
        seeds = sorted(set(every[0].by_seed).intersection(*(cell.by_seed for cell in every)))
        means = {seed: statistics.fmean(cell.by_seed[seed] for cell in every) for seed in seeds}
        if means:
            cells[MEAN] = Estimate(means, is_seen=any(cell.is_seen for cell in every))
    return {kind: cells}


def _in_paper(across: Across, datasets: int, summary: Column) -> PublishedRow | None:
    found = {column: row.in_paper for column, row in across.items() if row.in_paper}
    return _joined(found, datasets, summary) if found else None


def _joined(across: dict[Column, PublishedRow], datasets: int, summary: Column) -> PublishedRow:
    each = {
        column: row.published[summary] for column, row in across.items() if summary in row.published
    }
    mean = {MEAN: statistics.fmean(each.values())} if len(each) == datasets else {}
    return dataclasses.replace(next(iter(across.values())), published=each | mean)
