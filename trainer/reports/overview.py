"""Several datasets side by side, each by its mean over held-out domains."""

import dataclasses
import statistics

from featcache.datasets.catalogue import CATALOGUE
from trainer.reports.labels import Description, Labels
from trainer.reports.table import MEAN, Cells, Column, Estimate, Quoted, Row, Source, Table
from trainer.runs.search import grouped

Across = dict[Column, Row]  # one method, by dataset


def overviews(tables: list[Table]) -> list[Table]:
    """One for each protocol under which some row ran on two datasets or more."""
    whole = [table for table in tables if MEAN in table.columns and not table.is_detail]
    groups = grouped(whole, lambda it: it.sources if it.protocol != "leave-one-out" else None)
    return [table for group in groups if (table := _overview(sorted(group, key=_as_in_papers)))]


def _as_in_papers(table: Table) -> int:
    return [*CATALOGUE, table.dataset].index(table.dataset)


def _overview(tables: list[Table]) -> Table | None:
    by_column = {Column(table.dataset, is_domain=True): table for table in tables}
    matched = _matched(by_column)
    if not any(len(across) > 1 for across in matched):
        return None
    described = [_merged(across) for across in matched]
    labels = Labels(described)
    rows = [
        Row(
            label=label,
            description=about,
            runs=[run for row in across.values() for run in row.runs],
            figures=_figures(across, len(tables)),
            in_paper=_in_paper(across, len(tables)),
            search=next(iter(across.values())).search,
            picks=[pick for row in across.values() for pick in row.picks],
        )
        for across, about, label in zip(matched, described, labels.labels, strict=True)
    ]
    pairs = [(column, row) for column, table in by_column.items() for row in table.quoted]
    quoted = [_joined(dict(its), len(tables)) for its in grouped(pairs, lambda it: it[1].label)]
    return dataclasses.replace(
        tables[0],
        dataset=" + ".join(table.dataset for table in tables),
        test_domains=[],
        shared=labels.shared,
        columns=[*by_column, MEAN],
        rows=rows,
        quoted=quoted,
        is_overview=True,
    )


def _matched(tables: dict[Column, Table]) -> list[Across]:
    matched: list[Across] = []
    for column, table in tables.items():
        rows = [row for row in table.rows if Source.VALIDATION not in row.figures]
        for row in rows:
            about = row.description
            # Rows that read alike match first.
            fitting = [
                across
                for across in matched
                if column not in across
                and all(_agree(about, other.description) for other in across.values())
                and not any(_reads_alike(it, across) for it in rows if it.label != row.label)
            ]
            if fitting:
                max(fitting, key=lambda across: _reads_alike(row, across))[column] = row
            else:
                matched.append({column: row})
    return matched


def _reads_alike(row: Row, across: Across) -> bool:
    return _merged(across).label() == row.description.label()


def _agree(one: Description, other: Description) -> bool:
    """A value may be one benchmark's default, and so unsaid, and a departure on another."""
    setups = one.example.setup, other.example.setup
    return (one.method, one.name) == (other.method, other.name) and all(
        one.traits.get(name) == other.traits.get(name)
        or (name in setups[0] and setups[0][name] == setups[1].get(name))
        for name in one.traits | other.traits
    )


def _merged(across: Across) -> Description:
    every = [row.description for row in across.values()]
    traits = {name: words for about in every for name, words in about.traits.items()}
    return dataclasses.replace(every[0], traits=traits)


def _figures(across: Across, datasets: int) -> dict[Source, Cells]:
    (source,) = next(iter(across.values())).figures
    cells = {
        column: its[MEAN] for column, row in across.items() if MEAN in (its := row.figures[source])
    }
    every = list(cells.values())
    if len(every) == datasets:
        seeds = sorted(set(every[0].by_seed).intersection(*(cell.by_seed for cell in every)))
        means = {seed: statistics.fmean(cell.by_seed[seed] for cell in every) for seed in seeds}
        cells |= {MEAN: Estimate(means, every[0].as_domainbed)} if means else {}
    return {source: cells}


def _in_paper(across: Across, datasets: int) -> Quoted | None:
    found = {column: row.in_paper for column, row in across.items() if row.in_paper}
    return _joined(found, datasets) if found else None


def _joined(across: dict[Column, Quoted], datasets: int) -> Quoted:
    each = {column: row.published[MEAN] for column, row in across.items() if MEAN in row.published}
    mean = {MEAN: statistics.fmean(each.values())} if len(each) == datasets else {}
    return dataclasses.replace(next(iter(across.values())), published=each | mean)
