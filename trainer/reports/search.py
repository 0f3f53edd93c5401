"""The paper's search over lambda and beta, decided on source validation and nothing else."""

import statistics
from collections import defaultdict

from trainer.reports.labels import Labels, phrase
from trainer.reports.methods import SEARCHED, search_point
from trainer.reports.run import Run, State
from trainer.reports.scores import estimates, held_out_by
from trainer.reports.table import Column, Row


def with_chosen_rows(rows: list[Row], labels: Labels, columns: list[Column]) -> list[Row]:
    """After each set of rows that differ only in lambda and beta, the best for each domain."""
    searches = defaultdict(list)
    for row in rows:
        searches[row.runs[0].setup_key(*SEARCHED)].append(row)
    ending_at = {grid[-1].label: grid for grid in searches.values() if len(grid) > 1}
    extended = []
    for row in rows:
        extended.append(row)
        if grid := ending_at.get(row.label):
            extended.append(_chosen_row(grid, labels, columns))
    return extended


def _chosen_row(grid: list[Row], labels: Labels, columns: list[Column]) -> Row:
    example = grid[0].runs[0]
    runs, chosen = [], {}
    for domain in held_out_by(example):
        candidates = [finished for row in grid if (finished := _finished(row, domain))]
        if best := _best(candidates):
            runs += best
            point = ", ".join(phrase(*setting) for setting in search_point(best[0]).items())
            is_partial = len(candidates) < len(grid)
            chosen[domain] = point + (f" (of {len(candidates)} finished)" if is_partial else "")
    return Row(
        label=f"{labels.of(example, without=SEARCHED)}, chosen on validation",
        runs=runs,
        cells=estimates(runs, columns),
        chosen=chosen,
    )


def _finished(row: Row, domain: str) -> list[Run]:
    return [run for run in row.runs if run.test_domain == domain and run.state is State.FINISHED]


def _best(candidates: list[list[Run]]) -> list[Run] | None:
    """A seed draws its own validation images, so only seeds that every candidate has compare."""
    seeds = [{run.seed for run in runs} for runs in candidates]
    if not seeds or not (common := set.intersection(*seeds)):
        return None
    return max(
        candidates,
        key=lambda runs: statistics.fmean(
            run.validation_score for run in runs if run.seed in common
        ),
    )
