"""DomainBed's selection rules. Each picks a draw and a checkpoint within one seed and one split."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.run import Run, State
from trainer.runs.search import Rule, entries

# Any other selection makes one model, as SWAD does, and that is the run's only checkpoint.
_OFFER_EVERY_CHECKPOINT = ("best-validation", "best-average")

# By number, seed, sources and a held-out domain: runs on the same sources may score different ones.
Validators = dict[tuple[int, int, frozenset[str], str], Run]


class Checkpoint(NamedTuple):
    step: int | None  # None for the model that the run kept
    larger: dict[str, float]  # accuracy on that part of each held-out domain
    smaller: dict[str, float]


@dataclass(frozen=True)
class Pick:
    run: Run  # with the held-out scores of the checkpoint
    number: int
    step: int | None
    score: float  # that the rule ranks by
    compared: int = 1  # draws that had all of their runs


@dataclass(frozen=True)
class Search:
    rule: Rule
    is_drawn: bool
    candidates: list[tuple[int, Run]]
    validators: Validators

    @property
    def size(self) -> int:
        return len({number for number, _ in self.candidates})

    def picks(self) -> list[Pick]:
        """A draw that lacks a run, or its log, is skipped. A tie goes to the highest number."""
        scored = (self._best_checkpoint(number, run) for number, run in self.candidates)
        contests = defaultdict(list)
        for pick in filter(None, scored):
            contests[pick.run.split, pick.run.seed].append(pick)
        return [
            dataclasses.replace(max(its, key=lambda it: (it.score, it.number)), compared=len(its))
            for _, its in sorted(contests.items())
        ]

    def _best_checkpoint(self, number: int, run: Run) -> Pick | None:
        if run.state is not State.FINISHED:
            return None
        if self.rule is Rule.TRAINING_DOMAIN:  # the run itself has chosen by this rule
            return Pick(run, number, None, run.validation_score)
        try:
            own = _checkpoints(run)
            if self.rule is Rule.ORACLE:
                scored = [(statistics.fmean(own[-1].smaller.values()), own[-1])]
            else:
                left_out = self._left_out_scores(number, run)
                scored = [(statistics.fmean(its[it.step] for its in left_out), it) for it in own]
            score, best = max(scored, key=lambda pair: pair[0])  # the earliest of equals
            accuracies = {name: best.larger[name] for name in run.test_domains}
        except (RunError, OSError, LookupError, ValueError, TypeError, AttributeError):
            return None
        scores = {"test_accuracy": statistics.fmean(accuracies.values())}
        at_best = dataclasses.replace(run, scores=scores, test_by_domain=accuracies)
        return Pick(at_best, number, best.step, score)

    def _left_out_scores(self, number: int, run: Run) -> list[dict[int | None, float]]:
        """For each source, its accuracy at each step of the run that went without it."""
        sources = frozenset(run.train_domains)
        without = {it: self.validators[number, run.seed, sources - {it}, it] for it in sources}
        return [
            {it.step: it.larger[name] for it in _checkpoints(its)} for name, its in without.items()
        ]


def searches_under_rules(runs: Iterable[Run]) -> list[Search]:
    """One for each table that it has candidates in."""
    candidates = defaultdict(list)
    validators: dict[tuple[str, Rule, bool], Validators] = defaultdict(dict)
    for run in runs:
        for entry in entries(run):
            key = entry.search, entry.rule, entry.is_drawn
            if not entry.only_validates:
                candidates[*key, run.table_key].append((entry.number, run))
            elif run.state is State.FINISHED:
                trained = entry.number, run.seed, frozenset(run.train_domains)
                validators[key] |= {(*trained, name): run for name in run.test_domains}
    return [
        Search(rule, is_drawn, sorted(its, key=lambda it: it[0]), validators[name, rule, is_drawn])
        for (name, rule, is_drawn, _), its in sorted(candidates.items())
    ]


def _checkpoints(run: Run) -> list[Checkpoint]:
    if run.setup["selection"] in _OFFER_EVERY_CHECKPOINT:
        return [
            Checkpoint(line["step"], _part(line, "larger"), _part(line, "smaller"))
            for line in RunFolder(run.path).read_metrics()
        ]
    return [Checkpoint(None, run.test_by_domain, _part(run.record, "smaller"))]


def _part(record: Record, part: str) -> dict[str, float]:
    """A domain of under five images has no smaller part."""
    parts = record.get("oracle_by_domain", {})
    return {name: float(its[part]) for name, its in parts.items() if its.get(part) is not None}
