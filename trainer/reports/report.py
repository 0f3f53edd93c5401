"""From a folder of runs to a report: a table for each set of images and protocol."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from featcache.errors import first_few
from featcache.text import counted
from trainer.reports.finding import LeftOut, find_runs
from trainer.reports.labels import Labels, hash_length
from trainer.reports.methods import place
from trainer.reports.published import published_for
from trainer.reports.run import Run
from trainer.reports.scores import columns_of, estimates, gaps, held_out_by
from trainer.reports.search import with_chosen_rows
from trainer.reports.table import Row, Table
from trainer.runs.folder import RunError


@dataclass(frozen=True)
class Report:
    tables: list[Table]
    unreadable: list[LeftOut]
    repeats: list[LeftOut]


def build_report(directory: Path) -> Report:
    found = find_runs(directory)
    if not found.runs and found.unreadable:
        problems = [f"{folder.path}: {folder.reason}" for folder in found.unreadable]
        raise RunError(f"No run in {directory} can be read:\n{first_few(problems)}")
    if not found.runs:
        raise RunError(
            f"There are no runs in {directory} with a held-out domain. Make some with dccl train "
            "or dccl sweep."
        )
    # Equal hashes are equal weights, so one run can vouch for another that read them from a file.
    published_weights = {weights for run in found.runs for weights in run.published_weights}
    groups = _grouped(found.runs, lambda run: (run.setup["images_hash"], run.setup["protocol"]))
    names = _dataset_names([runs[0] for runs in groups])
    tables = [_table(*pair, published_weights) for pair in zip(names, groups, strict=True)]
    tables.sort(key=lambda table: (table.dataset.casefold(), table.protocol))
    return Report(tables, found.unreadable, found.repeats)


def _table(dataset: str, runs: list[Run], published_weights: Collection[str]) -> Table:
    first = runs[0]
    pools = sorted(_grouped(runs, Run.setup_key), key=lambda pool: place(pool[0]))
    labels = Labels([pool[0] for pool in pools], published_weights)
    columns = columns_of(first)
    seeds = sorted({run.seed for run in runs})
    rows = [
        Row(
            label=labels.of(pool[0]),
            runs=pool,
            cells=estimates(pool, columns),
            gaps=gaps(pool, seeds),
            published=published_for(pool[0], published_weights),
        )
        for pool in pools
    ]
    return Table(
        dataset=dataset,
        protocol=first.setup["protocol"],
        metric=first.setup["metric"],
        test_domains=held_out_by(first),
        shared=[counted(first.images, "image"), *labels.shared],
        columns=columns,
        rows=with_chosen_rows(rows, labels, columns),
    )


def _dataset_names(tables: list[Run]) -> list[str]:
    """Different images under one name are told apart by their hash."""
    uses = Counter((run.dataset, run.setup["protocol"]) for run in tables)
    length = hash_length(run.setup["images_hash"] for run in tables)
    return [
        run.dataset
        if uses[run.dataset, run.setup["protocol"]] == 1
        else f"{run.dataset} (images {run.setup['images_hash'][:length]})"
        for run in tables
    ]


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())
