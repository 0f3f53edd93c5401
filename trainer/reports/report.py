"""From runs to a report: a table for each set of images and protocol."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from featcache.text import counted
from trainer.recipe import CHOSEN_DOMAINS
from trainer.reports.comparison import called, called_in, compared
from trainer.reports.inventory import Inventory, LeftOut
from trainer.reports.labels import (
    Description,
    Labels,
    describe,
    description_of,
    hash_length,
    in_common,
    named,
    phrase,
)
from trainer.reports.methods import place
from trainer.reports.metrics import Metric
from trainer.reports.mixed_files import mixed_files
from trainer.reports.overview import overviews
from trainer.reports.picking import matching, names_in, no_such_row, picked
from trainer.reports.published import comparable, published_for, quoted_beside
from trainer.reports.sensitivity import sensitivities
from trainer.reports.soups import is_soup
from trainer.reports.table import ReportRow, ReportTable, ScoreKind, TableLayout
from trainer.runs.run import Run, RunState
from trainer.runs.search import (
    DOMAINBED_RULES,
    PAPER_GRID,
    Pick,
    Pool,
    Search,
    SelectionRule,
    find_searches,
    grouped,
    has_own_row,
    is_domainbed_only,
    is_validator_only,
)

_HOW_CHOSEN = {
    SelectionRule.MEAN_VALIDATION: "chosen on validation",
    SelectionRule.TRAINING_DOMAIN: "best of {} by training-domain validation",
    SelectionRule.LEAVE_ONE_OUT: "best of {} by leave-one-domain-out",
    SelectionRule.ORACLE: "best of {} on the test domain",
}


@dataclass(frozen=True)
class Report:
    tables: list[ReportTable]
    unreadable: list[LeftOut]
    repeats: list[LeftOut]
    overviews: list[ReportTable] = dataclasses.field(default_factory=list)


def build_report(
    inventory: Inventory,
    *,
    oracle: bool = False,
    published: bool = False,
    metric: Metric | None = None,
    rows: Sequence[str] = (),
    against: str | None = None,
) -> Report:
    """`oracle` adds the held-out scores of a search's candidates, and `published` the papers' other
    rows. `rows` and `against` name rows as a user does."""
    runs, repeats = inventory.distinct()
    # Equal hashes are equal weights, so one run can vouch for another that read them from a file.
    weights = {weights for run in runs for weights in run.published_weights}
    maker = _TableMaker(runs, weights, oracle, published, metric)
    shown = [run for run in runs if not is_validator_only(run)]
    groups = grouped(shown, lambda run: run.table_key)
    examples = [group[0] for group in groups]
    datasets = [(_dataset_name(group[0], examples), group) for group in groups]

    def tables_of(names: Sequence[str]) -> list[ReportTable]:
        picking = dataclasses.replace(maker, picking=names)
        return [table for dataset in datasets for table in picking.tables(*dataset)]

    tables = tables_of(())
    if rows:
        offered = called_in(tables)
        names = names_in(rows, offered)
        tables = tables_of(names)
        if against is not None and not matching(against, called_in(tables)):
            if not matching(against, offered):
                raise no_such_row("--against", against, offered)
            tables = tables_of([against, *names])
    tables.sort(key=lambda table: (table.dataset.casefold(), table.protocol, table.sources))
    every = [*tables, *overviews(tables)]
    if against is not None:
        every = compared(every, against)
    return Report(every[: len(tables)], inventory.unreadable, repeats, every[len(tables) :])


@dataclass(frozen=True)
class _TableMaker:
    every_run: list[Run]
    published_weights: Collection[str]
    oracle: bool
    published: bool
    metric: Metric | None
    picking: Sequence[str] = ()  # names of rows; with none, all are shown

    def tables(self, dataset: str, runs: list[Run]) -> Iterator[ReportTable]:
        """A column that is a mean over test domains is followed by a table of those."""
        table = self._table(dataset, runs)
        if table is None:
            return
        yield table
        if table.protocol == CHOSEN_DOMAINS and len(table.test_domains) > 1:
            for split in table.test_domains:
                of_split = [run for run in runs if run.split == split]
                if len(of_split[0].test_domains) > 1 and (detail := self._table(dataset, of_split)):
                    yield dataclasses.replace(detail, is_detail=True, sensitivities=[])

    def _table(self, dataset: str, runs: list[Run]) -> ReportTable | None:
        """None if no row of it was picked."""
        layout = TableLayout(runs, self.metric)
        rows = self._labelled(self._rows(runs, layout))
        numbers = _in_order(rows)
        if self.picking:
            offered = [called(rows[number]) for number in numbers]
            numbers = [numbers[position] for position in picked(self.picking, offered)]
            if not numbers:
                return None
            # The picked rows alone decide the columns, the seeds and the caption.
            paths = {run.path for number in numbers for run in rows[number].all_runs}
            layout = TableLayout([run for run in runs if run.path in paths], self.metric)
            rows = [
                dataclasses.replace(row, label_among_all=before.label, chosen=before.chosen)
                for row, before in zip(self._rows(runs, layout), rows, strict=True)
            ]
        rows = [rows[number] for number in numbers]
        labels = Labels([row.description for row in rows])
        rows = _with_labels(rows, labels)
        first, quoted = runs[0], quoted_beside(rows) if self.published else []
        return ReportTable(
            dataset=dataset,
            protocol=first.protocol,
            metric=first.metric,
            shown=self.metric,
            summary=layout.summary,
            sources=len(first.train_domains),
            test_domains=layout.splits,
            shared=[
                *([counted(first.images, "image")] if first.images else []),
                *labels.shared,
                *mixed_files(rows),
            ],
            columns=layout.columns,
            rows=[
                dataclasses.replace(row, in_paper=comparable(row.in_paper, layout, self.metric))
                for row in rows
            ],
            quoted=list(filter(None, (comparable(row, layout, self.metric) for row in quoted))),
            unswept=layout.unswept,
            sensitivities=sensitivities(_on_grids(rows), self.published_weights),
        )

    def _labelled(self, rows: list[ReportRow]) -> list[ReportRow]:
        rows = _with_labels(rows, Labels([row.description for row in rows]))
        by_setup = {row.runs[0].setup_key(): row.label for row in rows if row.search is None}
        return [dataclasses.replace(row, chosen=self._choices(row, by_setup)) for row in rows]

    def _rows(self, runs: list[Run], layout: TableLayout) -> list[ReportRow]:
        """Without labels. A search follows its candidates if they have rows of their own."""
        pools = sorted(grouped(runs, Run.setup_key), key=lambda pool: place(pool[0]))
        searches = find_searches(pools, self.every_run)
        grids = [search for search in searches if search.rule not in DOMAINBED_RULES]
        competing = {run.path for search in grids for run in search.runs}
        pools = [pool for pool in pools if self.oracle or has_own_row(pool)]
        described = describe(pools, [search.pools for search in grids], self.published_weights)
        rows = []
        for pool in pools:
            about = named(described[pool[0].setup_key()], pool)
            rows.append(self._pool_row(pool, about, layout, competes=pool[0].path in competing))
            for search in grids:
                if search.pools[-1] is pool:
                    rivals = [named(described[one[0].setup_key()], one) for one in search.pools]
                    rows.append(self._search_row(search, rivals, layout))
        for search in searches:
            if search.rule in DOMAINBED_RULES:
                rivals = [self._described(run) for run in search.runs]
                rows.append(self._search_row(search, rivals, layout))
        return rows

    def _described(self, run: Run) -> Description:
        return named(description_of(run, self.published_weights), [run])

    def _pool_row(
        self, pool: Pool, about: Description, layout: TableLayout, *, competes: bool
    ) -> ReportRow:
        is_draw = all(map(is_domainbed_only, pool))
        if not (competes or is_draw):
            return ReportRow(
                description=about,
                runs=pool,
                figures={ScoreKind.MEASURED: layout.cells(pool)},
                gaps=layout.gaps(pool),
                in_paper=published_for(pool[0], self.published_weights),
            )
        figures = {ScoreKind.VALIDATION: layout.cells(pool, "val")}
        if self.oracle:
            figures[ScoreKind.ORACLE] = layout.cells(pool)
        gaps = [] if is_draw else layout.gaps(pool)  # a draw is of one seed
        return ReportRow(description=about, runs=pool, figures=figures, gaps=gaps)

    def _search_row(
        self, search: Search, rivals: list[Description], layout: TableLayout
    ) -> ReportRow:
        size = counted(len(search.candidates), "draw" if search.is_drawn else "row")
        about = in_common(rivals, _HOW_CHOSEN[search.rule].format(size))
        picks = search.picks()
        winners = [pick.run for pick in picks]
        cells, in_paper = layout.cells(winners), None
        gaps = [gap for gap in layout.gaps(winners) if gap.state is RunState.UNRECORDED]
        if search.rule in DOMAINBED_RULES:
            about.traits.pop("track_test", None)  # the rule's own doing
            # A finished run that nothing could pick waits for those that score it.
            waiting = [
                dataclasses.replace(run, state=RunState.UNFINISHED) if run.is_finished else run
                for run in search.runs
            ]
            gaps = layout.gaps(winners + waiting)
        if search.is_drawn:
            first = search.runs[0]
            about = named(about, [first])
            if search.rule is SelectionRule.TRAINING_DOMAIN:  # as the paper's baselines were
                in_paper = published_for(first, self.published_weights, len(search.candidates))
        kind = ScoreKind.ORACLE if search.rule is SelectionRule.ORACLE else ScoreKind.MEASURED
        return ReportRow(
            description=about,
            runs=winners,
            figures={kind: cells},
            gaps=gaps,
            in_paper=in_paper,
            search=search,
            picks=picks,
        )

    def _choices(self, row: ReportRow, labels: Mapping[str, str]) -> dict[str, str] | None:
        """What a search chose for each held-out domain. `labels` are the other rows', by setup."""
        if row.search is None:
            return None
        choices = {}
        for picks in grouped(row.picks, lambda pick: pick.run.split):
            if row.domainbed_rule:
                words = [self._seeds_choice(row.search, pick, row.description) for pick in picks]
            else:
                words = [self._shared_choice(row.search, picks[0], labels)]
            choices[picks[0].run.split] = ", ".join(words)
        return choices

    def _seeds_choice(self, search: Search, pick: Pick, about: Description) -> str:
        if search.is_drawn:
            name = f"draw {pick.number}"
        else:
            own = description_of(pick.run, self.published_weights)
            given = pick.run.row_name
            name = given.text if given else own.label(without=[*about.traits, "track_test"])
        return f"{name} at step {pick.step:,}" if pick.step else name

    def _shared_choice(self, search: Search, pick: Pick, labels: Mapping[str, str]) -> str:
        is_paper_grid = len({pool[0].setup_key(*PAPER_GRID) for pool in search.pools}) == 1
        if is_paper_grid and not pick.run.row_name:
            name = ", ".join(phrase(key, pick.run.setup.get(key)) for key in PAPER_GRID)
        else:
            name = labels[pick.run.setup_key()]
        if pick.compared < len(search.candidates):
            return f"{name} (of {pick.compared} finished)"
        return name


def _with_labels(rows: list[ReportRow], labels: Labels) -> list[ReportRow]:
    pairs = zip(rows, labels.labels, strict=True)
    return [dataclasses.replace(row, label=label) for row, label in pairs]


def _in_order(rows: list[ReportRow]) -> list[int]:
    """The rows' places. Sorting would part a row of `choose = true` from its candidates."""
    places = list(range(len(rows)))
    rules = {row.search.rule for row in rows if row.search}
    if rules and SelectionRule.MEAN_VALIDATION not in rules:
        places.sort(key=lambda number: place(rows[number].description.example))
    return places


def _on_grids(rows: list[ReportRow]) -> list[Run]:
    """The rows' runs, each once. A random search's draws change many settings at a time."""
    kept = [row for row in rows if not (row.search and row.search.is_drawn)]
    return list(
        {run.path: run for row in kept for run in row.all_runs if not is_soup(run)}.values()
    )


def _dataset_name(run: Run, tables: list[Run]) -> str:
    name = _of_the_images(run, tables)
    is_split_both_ways = any(
        other.table_key[:-1] == run.table_key[:-1] and other.is_own_data for other in tables
    )
    return f"{name} (DomainBed's split)" if is_split_both_ways and not run.is_own_data else name


def _of_the_images(run: Run, tables: list[Run]) -> str:
    """Different images under one name are told apart by their folders, or else by their hash."""
    title = (run.dataset, run.table_key[1:3])
    tables = list({other.table_key[:3]: other for other in tables}.values())
    namesakes = [other for other in tables if (other.dataset, other.table_key[1:3]) == title]
    if len(namesakes) == 1:
        return run.dataset
    folders = {Path(other.source).absolute() for other in namesakes}
    if len(folders) == len(namesakes) and all(other.source for other in namesakes):
        common = os.path.commonpath(folder.parent for folder in folders)
        return f"{run.dataset} ({os.path.relpath(run.source, common)})"
    length = hash_length(other.setup["images_hash"] for other in namesakes)
    return f"{run.dataset} (images {run.setup['images_hash'][:length]})"
