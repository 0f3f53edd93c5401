"""Which runs compete, and which win: on source validation and nothing else."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from enum import StrEnum
from typing import NamedTuple, TypeVar

from trainer.runs.run import Run, State

PAPER_GRID = ("paper_lambda", "paper_beta")

Item = TypeVar("Item")
Pool = list[Run]  # runs that differ only in seed and held-out domain


class Rule(StrEnum):
    """DomainBed's three ways to pick a draw and a checkpoint."""

    TRAINING_DOMAIN = "training-domain"
    LEAVE_ONE_OUT = "leave-one-out"
    ORACLE = "oracle"


class Entry(NamedTuple):
    """A run's part in a search under a rule. It is recorded as the name of an empty file."""

    search: str
    rule: Rule
    number: int  # of the draw, or of the row where nothing is drawn
    is_drawn: bool
    only_validates: bool = False  # it holds out a source too, to score the runs that train on it

    @property
    def name(self) -> str:
        kind, role = "draw" if self.is_drawn else "row", "-validates" * self.only_validates
        return f"{self.search}-{self.rule}-{kind}{self.number}{role}"


_ENTRY = re.compile(rf"search-(\w+)-({'|'.join(Rule)})-(draw|row)([0-9]{{1,6}})(-validates)?")


def entries(run: Run) -> list[Entry]:
    found = filter(None, map(_ENTRY.fullmatch, sorted(run.searches)))
    return [Entry(it[1], Rule(it[2]), int(it[4]), it[3] == "draw", bool(it[5])) for it in found]


def grids(run: Run) -> set[str]:
    """Its searches by `choose = true`."""
    return {name for name in run.searches if not _ENTRY.fullmatch(name)}


def is_only_entered(run: Run) -> bool:
    """Whether it was asked for under a rule, and never for its own sake."""
    return bool(entries(run)) and not run.is_also_plain


def grouped(runs: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def searches(pools: list[Pool], *, under_rules: bool = True) -> list[list[Pool]]:
    """The candidates of each search that a sweep has recorded, and of each grid over the paper's
    lambda and beta. A search that was widened since is part of the wider one."""
    entrants = defaultdict(list)
    for number, pool in enumerate(pools):
        first = pool[0]
        names = {first.setup_key(*PAPER_GRID)}.union(*map(grids, pool))
        names |= {entry.search for run in pool for entry in entries(run) if under_rules}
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
        for runs in grouped(finished, lambda run: run.split):
            contests[runs[0].split].append(runs)
    return {domain: ranked for domain in sorted(contests) if (ranked := _ranked(contests[domain]))}


def _ranked(rivals: list[Pool]) -> list[Pool]:
    """A seed draws its own validation images, so only seeds that every rival has compare."""
    seeds = set.intersection(*({run.seed for run in runs} for runs in rivals))

    def score(runs: Pool) -> float:
        return statistics.fmean(run.validation_score for run in runs if run.seed in seeds)

    return sorted(rivals, key=score, reverse=True) if seeds else []
