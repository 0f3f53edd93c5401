"""From runs to a report: a table for each set of images and protocol."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from featcache.text import counted
from trainer.recipe import CHOSEN_DOMAINS
from trainer.reports.inventory import Inventory, LeftOut
from trainer.reports.labels import (
    Description,
    Labels,
    describe,
    description_of,
    hash_length,
    in_common,
    phrase,
)
from trainer.reports.methods import place
from trainer.reports.overview import overviews
from trainer.reports.published import published_for, quoted_beside
from trainer.reports.table import Layout, Row, Source, Table
from trainer.runs.rules import Search, searches_under_rules
from trainer.runs.run import Run, State
from trainer.runs.search import (
    PAPER_GRID,
    Pool,
    Rule,
    entries,
    grids,
    grouped,
    is_only_entered,
    rankings,
    searches,
)

_BY_RULE = {
    Rule.TRAINING_DOMAIN: "by training-domain validation",
    Rule.LEAVE_ONE_OUT: "by leave-one-domain-out",
    Rule.ORACLE: "on the test domain",
}


@dataclass(frozen=True)
class Report:
    tables: list[Table]
    unreadable: list[LeftOut]
    repeats: list[LeftOut]
    overviews: list[Table] = dataclasses.field(default_factory=list)


def build_report(
    found: Inventory,
    *,
    oracle: bool = False,
    published: bool = False,
    names: Mapping[Path, str] | None = None,
) -> Report:
    """`oracle` adds the held-out scores of a search's candidates, and `published` the papers' other
    rows. `names` are a sweep's own for the rows, by their runs' folders."""
    runs, repeats = found.distinct()
    # Equal hashes are equal weights, so one run can vouch for another that read them from a file.
    weights = {weights for run in runs for weights in run.published_weights}
    maker = _TableMaker(searches_under_rules(runs), weights, oracle, published, names or {})
    groups = grouped(filter(_has_a_row, runs), lambda run: run.table_key)
    examples = [group[0] for group in groups]
    tables = [
        table
        for group in groups
        for table in maker.tables(_dataset_name(group[0], examples), group)
    ]
    tables.sort(key=lambda table: (table.dataset.casefold(), table.protocol, table.sources))
    return Report(tables, found.unreadable, repeats, overviews(tables))


def _has_a_row(run: Run) -> bool:
    roles = {entry.only_validates for entry in entries(run)}
    return bool(grids(run)) or run.is_also_plain or roles != {True}


@dataclass(frozen=True)
class _TableMaker:
    under_rules: list[Search]
    published_weights: Collection[str]
    oracle: bool
    published: bool
    names: Mapping[Path, str]

    def tables(self, dataset: str, runs: list[Run]) -> Iterator[Table]:
        """A column that is a mean over test domains is followed by a table of those."""
        yield self._table(dataset, runs)
        parts = grouped(sorted(runs, key=lambda run: run.split), lambda run: run.split)
        if runs[0].setup["protocol"] == CHOSEN_DOMAINS and len(parts) > 1:
            for part in (part for part in parts if len(part[0].test_domains) > 1):
                yield dataclasses.replace(self._table(dataset, part), is_detail=True)

    def _table(self, dataset: str, runs: list[Run]) -> Table:
        first, layout = runs[0], Layout(runs)
        seeds = sorted({run.seed for run in runs})
        every = sorted(grouped(runs, Run.setup_key), key=lambda pool: place(pool[0]))
        plain = [pool for pool in every if any(grids(it) or not is_only_entered(it) for it in pool)]
        pools = every if self.oracle else plain  # a rule's candidates are many
        contests = searches(plain, under_rules=False)
        candidates = {pool[0].path for search in contests for pool in search}
        described = describe(pools, contests, self.published_weights)
        rows, closing = [], []
        for pool in pools:
            about = dataclasses.replace(described[pool[0].setup_key()], name=self._name(pool))
            is_candidate = pool[0].path in candidates or all(map(is_only_entered, pool))
            rows.append(self._row(about, pool, layout, seeds, is_candidate=is_candidate))
            for search in (search for search in contests if search[-1] is pool):
                rivals = [described[its[0].setup_key()] for its in search]
                closing.append((len(rows), search))
                about = in_common(rivals, "chosen on validation")
                rows.append(Row(description=about, runs=[], figures={}))
        paths = {run.path for run in runs}
        ruled = [
            self._ruled_row(dataclasses.replace(search, candidates=here), layout, seeds)
            for search in self.under_rules
            if (here := [pair for pair in search.candidates if pair[1].path in paths])
        ]
        labels = Labels([row.description for row in rows + ruled])
        rows = [
            dataclasses.replace(row, label=label)
            for row, label in zip(rows + ruled, labels.labels, strict=True)
        ]
        called = {row.runs[0].path: row.label for row in rows[: len(rows) - len(ruled)] if row.runs}
        for number, search in closing:
            rows[number] = self._chosen_row(rows[number], search, called, layout)
        if ruled and not closing:
            rows.sort(key=lambda row: place(row.description.example))
        return Table(
            dataset=dataset,
            protocol=first.setup["protocol"],
            metric=first.setup["metric"],
            sources=len(first.train_domains),
            test_domains=layout.splits,
            shared=[counted(first.images, "image"), *labels.shared],
            columns=layout.columns,
            rows=rows,
            quoted=quoted_beside(rows) if self.published else [],
        )

    def _name(self, runs: list[Run]) -> str | None:
        names = dict.fromkeys(self.names[run.path] for run in runs if run.path in self.names)
        return " / ".join(names) or None

    def _row(
        self, about: Description, pool: Pool, layout: Layout, seeds: list[int], is_candidate: bool
    ) -> Row:
        measured = layout.cells(pool)
        if is_candidate:
            figures = {Source.VALIDATION: layout.cells(pool, "val")}
            figures |= {Source.ORACLE: measured} if self.oracle else {}
            gaps = [] if all(map(is_only_entered, pool)) else layout.gaps(pool, seeds)
            return Row(description=about, runs=pool, figures=figures, gaps=gaps)
        return Row(
            description=about,
            runs=pool,
            figures={Source.MEASURED: measured},
            gaps=layout.gaps(pool, seeds),
            in_paper=published_for(pool[0], self.published_weights),
        )

    def _chosen_row(
        self, row: Row, search: list[Pool], labels: Mapping[Path, str], layout: Layout
    ) -> Row:
        calls = {pool[0].setup_key(): labels[pool[0].path] for pool in search}
        is_paper_grid = len({pool[0].setup_key(*PAPER_GRID) for pool in search}) == 1
        runs, chosen = [], {}
        for split, (best, *rest) in rankings(search).items():
            runs += best
            point = ", ".join(phrase(name, best[0].setup.get(name)) for name in PAPER_GRID)
            chosen[split] = (
                point if is_paper_grid and not self.names else calls[best[0].setup_key()]
            ) + (f" (of {1 + len(rest)} finished)" if 1 + len(rest) < len(search) else "")
        figures = {Source.MEASURED: layout.cells(runs)}
        return dataclasses.replace(row, runs=runs, figures=figures, chosen=chosen)

    def _ruled_row(self, search: Search, layout: Layout, seeds: list[int]) -> Row:
        candidates, picks = [run for _, run in search.candidates], search.picks()
        rivals = [description_of(run, self.published_weights) for run in candidates]
        size = counted(search.size, "draw" if search.is_drawn else "row")
        about = in_common(rivals, f"best of {size} {_BY_RULE[search.rule]}")
        about.traits.pop("track_test", None)  # the rule's own doing
        if search.is_drawn:
            about = dataclasses.replace(about, name=self._name(candidates[:1]))

        def call(number: int, run: Run) -> str:
            own = description_of(run, self.published_weights).label([*about.traits, "track_test"])
            return f"draw {number}" if search.is_drawn else self._name([run]) or own

        chosen = {
            of_split[0].run.split: ", ".join(
                call(pick.number, pick.run) + (f" at step {pick.step:,}" if pick.step else "")
                for pick in of_split
            )
            for of_split in grouped(picks, lambda pick: pick.run.split)
        }
        runs = [pick.run for pick in picks]
        cells = {
            column: dataclasses.replace(cell, as_domainbed=True)
            for column, cell in layout.cells(runs).items()
        }
        # A finished run that nothing could pick waits for those that score it.
        waiting = [
            dataclasses.replace(run, state=State.UNFINISHED) if run.scores else run
            for run in candidates
        ]
        is_papers = search.rule is Rule.TRAINING_DOMAIN and search.is_drawn
        in_paper = published_for(candidates[0], self.published_weights, search.size)
        return Row(
            description=about,
            runs=runs,
            figures={Source.ORACLE if search.rule is Rule.ORACLE else Source.MEASURED: cells},
            gaps=layout.gaps(runs + waiting, seeds),
            in_paper=in_paper if is_papers else None,
            chosen=chosen,
            search=search,
            picks=picks,
        )


def _dataset_name(run: Run, tables: list[Run]) -> str:
    """Different images under one name are told apart by their folders, or else by their hash."""
    title = (run.dataset, run.table_key[1:])
    namesakes = [other for other in tables if (other.dataset, other.table_key[1:]) == title]
    if len(namesakes) == 1:
        return run.dataset
    folders = {Path(other.source).absolute() for other in namesakes}
    if len(folders) == len(namesakes) and all(other.source for other in namesakes):
        common = os.path.commonpath(folder.parent for folder in folders)
        return f"{run.dataset} ({os.path.relpath(run.source, common)})"
    length = hash_length(other.setup["images_hash"] for other in namesakes)
    return f"{run.dataset} (images {run.setup['images_hash'][:length]})"
