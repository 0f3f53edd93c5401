"""Which columns a table has, and what a row's runs give in each."""

import statistics
from collections import defaultdict

from trainer.reports.run import Run, State
from trainer.reports.table import Column, Estimate, Gap, Summary

_OFFICIAL_SCORES = {
    Column(Summary.ACCURACY): "test_accuracy",
    Column(Summary.WORST): "test_worst_domain_accuracy",
    Column(Summary.MACRO_F1): "test_macro_f1",
}


def held_out_by(run: Run) -> list[str]:
    """What a complete row of such runs holds out."""
    return [run.test_domain] if run.setup["protocol"] == "official" else run.domains


def columns_of(run: Run) -> list[Column]:
    if run.setup["protocol"] == "official":
        columns = list(_OFFICIAL_SCORES)
        return columns if run.setup["metric"] == "macro_f1" else columns[:-1]
    domains = [Column(domain, is_domain=True) for domain in run.domains]
    worst = [Column(Summary.WORST)] if run.benchmark == "Camelyon17" else []
    return [*domains, Column(Summary.MEAN), *worst]


def estimates(runs: list[Run], columns: list[Column]) -> dict[Column, Estimate]:
    by_seed = defaultdict(list)
    for run in runs:
        if run.state is State.FINISHED:
            by_seed[run.seed].append(run)
    scores = {seed: _seed_scores(by_seed[seed]) for seed in sorted(by_seed)}
    return {
        column: Estimate(values)
        for column in columns
        if (values := {seed: its[column] for seed, its in scores.items() if column in its})
    }


def gaps(runs: list[Run], seeds: list[int]) -> list[Gap]:
    states = {(run.test_domain, run.seed): run.state for run in runs}
    return [
        Gap(domain, seed, state)
        for domain in held_out_by(runs[0])
        for seed in seeds
        if (state := states.get((domain, seed), State.ABSENT)) is not State.FINISHED
    ]


def _seed_scores(runs: list[Run]) -> dict[Column, float]:
    first = runs[0]
    if first.setup["protocol"] == "official":
        return {column: first.scores[name] for column, name in _OFFICIAL_SCORES.items()}
    scores = {Column(run.test_domain, is_domain=True): run.scores["test_accuracy"] for run in runs}
    if len(scores) < len(first.domains):
        return scores  # a mean of the easy domains alone would flatter
    return scores | {
        Column(Summary.MEAN): statistics.fmean(scores.values()),
        Column(Summary.WORST): min(scores.values()),
    }
