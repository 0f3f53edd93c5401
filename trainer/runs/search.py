"""Which runs compete, and which win: on source validation and nothing else."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from trainer.runs.run import Run, State

PAPER_GRID = ("paper_lambda", "paper_beta")

Pool = list[Run]  # runs that differ only in seed and held-out domain


def grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def searches(pools: list[Pool]) -> list[list[Pool]]:
    """The candidates of each search that a sweep has recorded, and of each grid over the paper's
    lambda and beta. A search that was widened since is part of the wider one."""
    entrants = defaultdict(list)
    for number, pool in enumerate(pools):
        first = pool[0]
        names = {first.setup_key(*PAPER_GRID)}.union(*(run.searches for run in pool))
        for name in sorted(names):
            entrants[name, first.setup["images_hash"], first.setup["protocol"]].append(number)
    fields = dict.fromkeys(frozenset(its) for its in entrants.values() if len(its) > 1)
    widest = [field for field in fields if not any(field < other for other in fields)]
    return [[pools[number] for number in sorted(field)] for field in widest]


def rankings(candidates: list[Pool]) -> dict[str, list[Pool]]:
    """For each held-out domain, the candidates' finished runs on it, with the winner's first.

    Each domain chooses alone, since the other runs validate on it. A tie goes to the earlier.
    """
    contests = defaultdict(list)
    for pool in candidates:
        finished = (run for run in pool if run.state is State.FINISHED)
        for runs in grouped(finished, lambda run: run.test_domain):
            contests[runs[0].test_domain].append(runs)
    return {domain: ranked for domain in sorted(contests) if (ranked := _ranked(contests[domain]))}


def _ranked(rivals: list[Pool]) -> list[Pool]:
    """A seed draws its own validation images, so only seeds that every rival has compare."""
    seeds = set.intersection(*({run.seed for run in runs} for runs in rivals))

    def score(runs: Pool) -> float:
        return statistics.fmean(run.validation_score for run in runs if run.seed in seeds)

    return sorted(rivals, key=score, reverse=True) if seeds else []
