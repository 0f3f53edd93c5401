"""Searches: which runs compete, and which of them each of the four rules picks."""

import dataclasses
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self, TypeVar

from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.run import Run

PAPER_GRID = ("paper_lambda", "paper_beta")

# Any other selection makes one model, as SWAD does, and that is the run's only checkpoint.
_OFFER_EVERY_CHECKPOINT = ("best-validation", "best-average")

Item = TypeVar("Item")
Pool = list[Run]  # runs that differ only in seed and held-out domain
# By candidate, seed, sources and a held-out domain: runs on the same sources may score other ones.
Validators = dict[tuple[int, int, frozenset[str], str], Run]


class SelectionRule(StrEnum):
    """How a search picks. Only the oracle reads the domain that a run is tested on."""

    # `choose = true`: one candidate for all seeds, by its mean validation score.
    MEAN_VALIDATION = "mean-validation"
    # DomainBed's: a candidate and a checkpoint for each seed.
    TRAINING_DOMAIN = "training-domain"
    LEAVE_ONE_OUT = "leave-one-out"
    ORACLE = "oracle"


DOMAINBED_RULES = (SelectionRule.TRAINING_DOMAIN, SelectionRule.LEAVE_ONE_OUT, SelectionRule.ORACLE)

_DOMAINBED_MARKER = re.compile(
    rf"(\w+)-({'|'.join(DOMAINBED_RULES)})-(draw|row)([0-9]{{1,6}})(-validates)?"
)


class SearchMarker(NamedTuple):
    """A run's part in a search. It is stored as the name of an empty file in the run's folder."""

    search: str
    rule: SelectionRule = SelectionRule.MEAN_VALIDATION  # which stores nothing below
    number: int = 0  # of the draw, or of the row where nothing is drawn
    is_drawn: bool = False
    only_validates: bool = False  # it holds out a source too, to score the runs that train on it

    @classmethod
    def parse(cls, name: str) -> Self:
        match = _DOMAINBED_MARKER.fullmatch(name)
        if match is None:
            return cls(name)
        search, rule, kind, number, validates = match.groups()
        return cls(search, SelectionRule(rule), int(number), kind == "draw", bool(validates))

    @property
    def name(self) -> str:
        if self.rule is SelectionRule.MEAN_VALIDATION:
            return self.search
        kind = "draw" if self.is_drawn else "row"
        role = "-validates" if self.only_validates else ""
        return f"{self.search}-{self.rule}-{kind}{self.number}{role}"


@dataclass(frozen=True)
class Pick:
    run: Run  # with the held-out scores of the checkpoint
    number: int  # of its candidate
    step: int | None  # None for the model that the run kept
    score: float  # that the rule ranks by
    compared: int = 1  # candidates that had all of their runs


class _HeldOutScores(NamedTuple):
    """A checkpoint's accuracy on the two splits of each held-out domain."""

    step: int | None
    in_split: dict[str, float]  # the larger, which gives the test score
    out_split: dict[str, float]


@dataclass(frozen=True)
class Search:
    rule: SelectionRule
    candidates: dict[int, list[Run]]  # by number, in its order
    is_drawn: bool = False
    validators: Validators = field(default_factory=dict)

    @classmethod
    def over(cls, pools: Iterable[Pool]) -> Self:
        """As `choose = true` makes these compete."""
        return cls(SelectionRule.MEAN_VALIDATION, dict(enumerate(pools)))

    @property
    def pools(self) -> list[Pool]:
        return list(self.candidates.values())

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.candidates.values() for run in runs]

    def picks(self) -> list[Pick]:
        """The winning runs. A candidate that lacks a run, or its log, is skipped.

        Each held-out domain chooses alone, since the other runs validate on it.
        """
        by_split = defaultdict(list)
        for number, runs in self.candidates.items():
            for run in runs:
                pick = self._best_checkpoint(number, run)
                if pick is not None:
                    by_split[run.split].append(pick)
        winners = _best_of_each_seed if self.rule in DOMAINBED_RULES else _best_over_seeds
        return [pick for split in sorted(by_split) for pick in winners(by_split[split])]

    def _best_checkpoint(self, number: int, run: Run) -> Pick | None:
        if not run.is_finished:
            return None
        if self.rule in (SelectionRule.MEAN_VALIDATION, SelectionRule.TRAINING_DOMAIN):
            return Pick(run, number, None, run.validation_score)  # the run has chosen by this
        try:
            scored = self._scored_checkpoints(number, run)
            score, best = max(scored, key=lambda pair: pair[0])  # the earliest of equals
            accuracies = {name: best.in_split[name] for name in run.test_domains}
        except (RunError, OSError, LookupError, ValueError, TypeError, AttributeError):
            return None
        if best.step is None:
            return Pick(run, number, None, score)
        # A checkpoint logged its accuracy alone.
        scores = {"test_accuracy": statistics.fmean(accuracies.values())}
        by_domain = {name: {"accuracy": accuracy} for name, accuracy in accuracies.items()}
        at_best = dataclasses.replace(run, scores=scores, test_by_domain=by_domain)
        return Pick(at_best, number, best.step, score)

    def _scored_checkpoints(self, number: int, run: Run) -> list[tuple[float, _HeldOutScores]]:
        checkpoints = _checkpoints(run)
        if self.rule is SelectionRule.ORACLE:
            last = checkpoints[-1]
            return [(statistics.fmean(last.out_split.values()), last)]
        curves = [self._left_out_curve(number, run, source) for source in run.train_domains]
        return [
            (statistics.fmean(curve[checkpoint.step] for curve in curves), checkpoint)
            for checkpoint in checkpoints
        ]

    def _left_out_curve(self, number: int, run: Run, source: str) -> dict[int | None, float]:
        """The accuracy on one of the run's sources, at each step of the run that left it out."""
        others = frozenset(run.train_domains) - {source}
        validator = self.validators[number, run.seed, others, source]
        checkpoints = _checkpoints(validator)
        if run.setup["label_ratio"] < 1:  # which drops labels of the in split alone
            return {scores.step: scores.out_split[source] for scores in checkpoints}
        return {scores.step: scores.in_split[source] for scores in checkpoints}


def _best_of_each_seed(picks: list[Pick]) -> list[Pick]:
    """A tie goes to the highest number, as in DomainBed."""
    winners = []
    for rivals in grouped(picks, lambda pick: pick.run.seed):
        best = max(rivals, key=lambda pick: (pick.score, pick.number))
        winners.append(dataclasses.replace(best, compared=len(rivals)))
    return sorted(winners, key=lambda pick: pick.run.seed)


def _best_over_seeds(picks: list[Pick]) -> list[Pick]:
    """All runs of the candidate with the best mean. A tie goes to the lowest number."""
    rivals = grouped(picks, lambda pick: pick.number)
    # A seed draws its own validation images, so only seeds that every rival has compare.
    seeds = set.intersection(*({pick.run.seed for pick in rival} for rival in rivals))
    if not seeds:
        return []

    def mean_score(rival: list[Pick]) -> float:
        return statistics.fmean(pick.score for pick in rival if pick.run.seed in seeds)

    best = max(rivals, key=mean_score)
    score = mean_score(best)
    return [dataclasses.replace(pick, score=score, compared=len(rivals)) for pick in best]


def _checkpoints(run: Run) -> list[_HeldOutScores]:
    if run.setup["selection"] not in _OFFER_EVERY_CHECKPOINT:
        in_split = {name: scores["accuracy"] for name, scores in run.test_by_domain.items()}
        if run.setup.get("split"):  # a grouped split tests on the out split too
            in_split |= _accuracies(run.record, "larger")
        return [_HeldOutScores(None, in_split, _accuracies(run.record, "smaller"))]
    return [
        _HeldOutScores(line["step"], _accuracies(line, "larger"), _accuracies(line, "smaller"))
        for line in RunFolder(run.path).read_metrics()
    ]


def _accuracies(record: Record, split: str) -> dict[str, float]:
    """A domain of under five images has no out split."""
    return {
        domain: float(splits[split])
        for domain, splits in record.get("oracle_by_domain", {}).items()
        if splits.get(split) is not None
    }


def markers_of(run: Run) -> list[SearchMarker]:
    return [SearchMarker.parse(name) for name in sorted(run.searches)]


def is_domainbed_only(run: Run) -> bool:
    """Whether it was asked for under one of DomainBed's rules, and never for its own sake."""
    is_marked = any(marker.rule in DOMAINBED_RULES for marker in markers_of(run))
    return is_marked and not run.is_also_plain


def is_validator_only(run: Run) -> bool:
    """Whether it is there only to score other runs."""
    return is_domainbed_only(run) and all(marker.only_validates for marker in markers_of(run))


def has_own_row(pool: Pool) -> bool:
    """The draws of DomainBed's searches are too many for a row each."""
    rules = {marker.rule for run in pool for marker in markers_of(run)}
    return SelectionRule.MEAN_VALIDATION in rules or not all(map(is_domainbed_only, pool))


def find_searches(pools: list[Pool], every_run: list[Run]) -> list[Search]:
    """Those among the pools of one table, in its order. `every_run` holds their validators too."""
    rows = [pool for pool in pools if has_own_row(pool)]
    grids = _rival_pools(rows, [SelectionRule.MEAN_VALIDATION])
    return [*map(Search.over, grids), *_domainbed_searches(pools, every_run)]


def candidates_among(runs: Iterable[Run]) -> list[Run]:
    """Those that compete under any rule, so that their held-out scores must be withheld."""
    contests = _rival_pools(grouped(runs, Run.setup_key), list(SelectionRule))
    return [run for rivals in contests for pool in rivals for run in pool]


def _rival_pools(pools: list[Pool], rules: list[SelectionRule]) -> list[list[Pool]]:
    """The pools of each search under these rules, and of each grid over the paper's lambda and
    beta. A search that was widened since is part of the wider one."""
    members = defaultdict(list)
    for number, pool in enumerate(pools):
        first = pool[0]
        markers = [marker for run in pool for marker in markers_of(run) if marker.rule in rules]
        for name in [*sorted({marker.search for marker in markers}), first.setup_key(*PAPER_GRID)]:
            members[name, first.setup["images_hash"], first.protocol].append(number)
    contests = dict.fromkeys(frozenset(numbers) for numbers in members.values() if len(numbers) > 1)
    widest = [contest for contest in contests if not any(contest < other for other in contests)]
    return [[pools[number] for number in sorted(contest)] for contest in widest]


def _domainbed_searches(pools: list[Pool], every_run: list[Run]) -> list[Search]:
    paths = {run.path for pool in pools for run in pool}
    searches: dict[tuple[str, SelectionRule, bool], Search] = {}
    marked = [(marker, run) for run in every_run for marker in markers_of(run)]
    for marker, run in sorted(marked, key=lambda pair: pair[0].number):
        if marker.rule not in DOMAINBED_RULES:
            continue
        key = marker.search, marker.rule, marker.is_drawn
        search = searches.setdefault(key, Search(marker.rule, {}, marker.is_drawn))
        if marker.only_validates and run.is_finished:
            for domain in run.test_domains:
                sources = frozenset(run.train_domains)
                search.validators[marker.number, run.seed, sources, domain] = run
        elif not marker.only_validates and run.path in paths:
            search.candidates.setdefault(marker.number, []).append(run)
    return [searches[key] for key in sorted(searches) if searches[key].candidates]


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
