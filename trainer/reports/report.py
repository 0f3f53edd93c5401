"""From runs to a report: a table for each set of images and protocol."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from featcache.text import counted
from trainer.reports.inventory import Inventory, LeftOut
from trainer.reports.labels import Labels, hash_length
from trainer.reports.methods import place
from trainer.reports.published import published_for
from trainer.reports.table import Row, Source, Table, cells_of, columns_of, gaps, held_out_by
from trainer.runs.run import Run
from trainer.runs.search import Pool, grouped, rankings, searches


@dataclass(frozen=True)
class Report:
    tables: list[Table]
    unreadable: list[LeftOut]
    repeats: list[LeftOut]


def build_report(
    found: Inventory, *, oracle: bool = False, names: Mapping[Path, str] | None = None
) -> Report:
    """`oracle` adds the held-out scores of a search's candidates. `names` are a sweep's own for
    the rows, by their runs' folders."""
    runs, repeats = found.distinct()
    # Equal hashes are equal weights, so one run can vouch for another that read them from a file.
    published_weights = {weights for run in runs for weights in run.published_weights}
    groups = grouped(runs, lambda run: (run.setup["images_hash"], run.setup["protocol"]))
    examples = [group[0] for group in groups]
    tables = [
        _table(_dataset_name(group[0], examples), group, published_weights, oracle, names)
        for group in groups
    ]
    tables.sort(key=lambda table: (table.dataset.casefold(), table.protocol))
    return Report(tables, found.unreadable, repeats)


def _table(
    dataset: str,
    runs: list[Run],
    published_weights: Collection[str],
    oracle: bool,
    names: Mapping[Path, str] | None,
) -> Table:
    first = runs[0]
    pools = sorted(grouped(runs, Run.setup_key), key=lambda pool: place(pool[0]))
    contests = searches(pools)
    candidates = {pool[0].path for search in contests for pool in search}
    labels = Labels(pools, contests, published_weights, names)
    seeds = sorted({run.seed for run in runs})
    rows = []
    uses: Counter[str] = Counter()
    for pool in pools:
        figures = {Source.MEASURED: cells_of(pool, first)}
        published = published_for(pool[0], published_weights)
        if pool[0].path in candidates:
            held_out = {Source.ORACLE: figures[Source.MEASURED]} if oracle else {}
            figures = {Source.VALIDATION: cells_of(pool, first, "val")} | held_out
            published = {}
        label, missing = labels.of(pool[0]), gaps(pool, seeds)
        rows.append(Row(label=label, runs=pool, figures=figures, gaps=missing, published=published))
        for search in (search for search in contests if search[-1] is pool):
            uses[label := labels.of_search(search)] += 1
            number = f" ({uses[label]})" if uses[label] > 1 else ""
            rows.append(_chosen_row(label + number, search, labels))
    return Table(
        dataset=dataset,
        protocol=first.setup["protocol"],
        metric=first.setup["metric"],
        test_domains=held_out_by(first),
        shared=[counted(first.images, "image"), *labels.shared],
        columns=columns_of(first),
        rows=rows,
    )


def _chosen_row(label: str, search: list[Pool], labels: Labels) -> Row:
    runs, chosen = [], {}
    choices = labels.choices(search)
    for domain, (best, *rest) in rankings(search).items():
        runs += best
        partial = f" (of {1 + len(rest)} finished)" if 1 + len(rest) < len(search) else ""
        chosen[domain] = choices[best[0].setup_key()] + partial
    figures = {Source.MEASURED: cells_of(runs, search[0][0])}
    return Row(label=label, runs=runs, figures=figures, chosen=chosen)


def _dataset_name(run: Run, tables: list[Run]) -> str:
    """Different images under one name are told apart by their folders, or else by their hash."""
    title = (run.dataset, run.setup["protocol"])
    namesakes = [other for other in tables if (other.dataset, other.setup["protocol"]) == title]
    if len(namesakes) == 1:
        return run.dataset
    folders = {Path(other.source).absolute() for other in namesakes}
    if len(folders) == len(namesakes) and all(other.source for other in namesakes):
        common = os.path.commonpath(folder.parent for folder in folders)
        return f"{run.dataset} ({os.path.relpath(run.source, common)})"
    length = hash_length(other.setup["images_hash"] for other in namesakes)
    return f"{run.dataset} (images {run.setup['images_hash'][:length]})"
