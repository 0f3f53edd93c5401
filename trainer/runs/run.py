"""A run's record, typed. It is upgraded and checked once, so a bad one can spoil nothing else."""

import json
import statistics
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

from featcache.text import joined
from trainer.recipe import CHOSEN_DOMAINS
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.naming import DECIDING
from trainer.runs.row_name import RowName

# Runs are pooled only if they agree in all of these, and in their recipe but for the seed.
_SETUP = {name: kind for name, kind in DECIDING.items() if name not in ("test_domain", "recipe")}
_SETUP |= {"selection": str, "metric": str}

# What stands for each key that older records lack.
_ADDED_KEYS: Record = {
    "source": "",
    "method_hash": None,
    # Not None, which would vouch that the weights are the published ones.
    "weights_file": "unknown",
    "anchor_weights_file": "unknown",
    "title": None,
    "test_balanced_accuracy": None,
    "calibration": None,
    "finished_at": None,
    "seen_test_domains": [],
    # Own data alone has these.
    "val_worst_class": None,
    "test_worst_class": None,
    "unscored_classes": [],
    "folds": None,
}

# Older runs and soups lack some of these, and a run that diverged has no calibration error.
_FURTHER_SCORES = ("macro_f1", "worst_domain_accuracy", "balanced_accuracy", "calibration_error")
# Beside a held-out domain, on the sources' images that the user marked as test.
SOURCE_TEST_SCORES = ("source_test_accuracy", "source_test_balanced_accuracy")


class RunState(StrEnum):
    """In order of progress, furthest first."""

    FINISHED = "finished"
    UNRECORDED = "unrecorded"  # finished, but without the score that a table shows
    UNFINISHED = "unfinished"
    PLANNED = "planned"
    ABSENT = "absent"

    @property
    def rank(self) -> int:
        return list(RunState).index(self)


class WorstClass(NamedTuple):
    recall: float
    name: str


@dataclass(frozen=True, kw_only=True)
class Run:
    path: Path
    state: RunState
    dataset: str
    source: str  # the dataset's folder; empty if it is not known
    benchmark: str | None
    images: int
    domains: list[str]
    test_domain: str  # several are joined by "+"
    train_domains: tuple[str, ...]  # both are empty under an official split
    test_domains: tuple[str, ...]
    seed: int
    steps: int
    setup: Record  # all that decides the result, but the seed and the held-out domain
    departures: Record  # the part of the recipe that is not the paper's, less the seed
    cache_size: tuple[int, int] | None  # views and probes, if the run read anchors or embeddings
    published_weights: frozenset[str]  # hashes that this run knows to come from no user's file
    searches: frozenset[str]  # the names of its search markers
    scores: dict[str, float]  # 0 to 1; empty until finished
    test_by_domain: dict[str, dict[str, float]]  # by domain, then such as `accuracy`
    worst_classes: dict[str, WorstClass]  # of the `val` and the `test` part, on own data
    seen_test_domains: tuple[str, ...]  # whose names the model that it started from trained on
    title: str | None  # its method's
    record: Record  # as it is stored, for `--json`
    is_also_plain: bool = False  # a copy of it is in no search
    is_swept: bool = False  # it has a job, so the runs that were planned with it are known
    row_name: RowName | None = None
    members: tuple["Run", ...] = ()  # of a soup, if they were found

    @classmethod
    def read(cls, folder: RunFolder, planned: Record | None = None) -> Self:
        """From its result, else from the record that it was `planned` with, else its settings."""
        if folder.is_finished:
            state, stored = RunState.FINISHED, folder.read_result()
        else:
            state = RunState.UNFINISHED if folder.has_begun else RunState.PLANNED
            stored = planned or folder.read_settings()
        return cls.of(folder, state, stored)

    @classmethod
    def of(cls, folder: RunFolder, state: RunState, stored: Record) -> Self:
        try:
            return cls._parse(folder, state, stored)
        except (ValueError, TypeError) as error:
            raise RunError(
                f"The record of {folder.path} is damaged: {error}. Copy it again, or remove the "
                "run and train it again."
            ) from error

    @classmethod
    def _parse(cls, folder: RunFolder, state: RunState, stored: Record) -> Self:
        record = upgraded(stored)
        setup = setup_of(record)
        train_domains, test_domains = _train_and_test_domains(record)
        scores, test_by_domain = {}, {}
        if state is RunState.FINISHED:
            test_by_domain = {name: _scores_on(record, name) for name in test_domains}
            scores = _scores(record, test_by_domain)
        return cls(
            path=folder.path,
            state=state,
            dataset=_typed(record, "dataset", str),
            source=str(record["source"]),
            benchmark=_typed(record, "benchmark", str | None),
            images=_typed(record, "images", int),
            domains=record["domains"],
            test_domain=joined(test_domains, record["domains"]) or record["test_domain"],
            train_domains=train_domains,
            test_domains=test_domains,
            seed=_typed(record, "seed", int),
            steps=_typed(record, "steps", int),
            setup=setup,
            departures=_recipe(record, "departures"),
            cache_size=_cache_size(record),
            published_weights=_published_weights(record),
            searches=folder.searches,
            scores=scores,
            test_by_domain=test_by_domain,
            worst_classes=_worst_classes(record),
            seen_test_domains=tuple(map(str, _typed(record, "seen_test_domains", list))),
            title=_typed(record, "title", str | None),
            record=stored,
        )

    @property
    def algorithm(self) -> str:
        return str(self.setup["algorithm"])

    @property
    def protocol(self) -> str:
        return str(self.setup["protocol"])

    @property
    def metric(self) -> str:
        return str(self.setup["metric"])

    @property
    def is_own_data(self) -> bool:
        """Whether it has the grouped split, and so weighs its classes equally."""
        return self.metric == "balanced_accuracy"

    @property
    def is_finished(self) -> bool:
        return self.state is RunState.FINISHED

    @property
    def validation_score(self) -> float:
        return self.scores[f"val_{self.metric}"]

    @property
    def split(self) -> str:
        """Its column in a table: the held-out domain, or such as `photo → the rest`."""
        if self.protocol != CHOSEN_DOMAINS:
            return self.test_domain
        rest = len(self.domains) - len(self.train_domains)
        targets = "the rest" if len(self.test_domains) == rest > 1 else self.test_domain
        return f"{joined(self.train_domains, self.domains)} → {targets}"

    @property
    def table_key(self) -> tuple[str, str, int, bool]:
        """Runs compare only on the same images, split and protocol, from as many sources."""
        return self.setup["images_hash"], self.protocol, len(self.train_domains), self.is_own_data

    def setup_key(self, *ignored: str) -> str:
        return key_of({name: value for name, value in self.setup.items() if name not in ignored})


def upgraded(record: Record) -> Record:
    """A run's record of any release, with the keys of this one."""
    return record | {key: value for key, value in _ADDED_KEYS.items() if key not in record}


def setup_of(record: Record) -> Record:
    setup = {name: _typed(record, name, kind) for name, kind in _SETUP.items()}
    if setup["protocol"] == "all-domains" and "train_domains" in record:  # which no column shows
        setup["train_domains"] = ", ".join(_typed(record, "train_domains", list))
    return setup | _recipe(record, "recipe") | {"algorithm": _typed(record, "algorithm", str)}


def key_of(setup: Record) -> str:
    # A learning rate of 1 is one of 1.0.
    floats = {name: float(value) for name, value in setup.items() if type(value) is int}
    return json.dumps(setup | floats, sort_keys=True)


def _train_and_test_domains(record: Record) -> tuple[tuple[str, ...], tuple[str, ...]]:
    domains, held_out = _typed(record, "domains", list), _typed(record, "test_domain", str)
    if not all(isinstance(domain, str) for domain in domains):
        raise ValueError("domains holds something other than names")
    if record["protocol"] == "leave-one-out":
        if held_out not in domains:
            raise ValueError(f"test_domain {held_out!r} is none of its domains")
        return tuple(name for name in domains if name != held_out), (held_out,)
    if record["protocol"] != CHOSEN_DOMAINS:
        return (), ()
    sources, targets = _typed(record, "train_domains", list), _typed(record, "test_domains", list)
    if not (sources and targets and all(name in domains for name in sources + targets)):
        raise ValueError("train_domains and test_domains must name some of its domains")
    return tuple(sources), tuple(targets)


def _scores(record: Record, by_domain: dict[str, dict[str, float]]) -> dict[str, float]:
    scores = {name: _fraction(record, name) for name in ("val_accuracy", f"val_{record['metric']}")}
    if record["protocol"] == "all-domains" and record.get("test_accuracy") is None:
        return scores
    scores |= {name: _fraction(record, name) for name in SOURCE_TEST_SCORES if name in record}
    tests = _test_scores(record)
    if len(by_domain) > 1:  # a mean over domains as the others are, where the record pools them
        tests.pop("calibration_error", None)
        if all("calibration_error" in of_domain for of_domain in by_domain.values()):
            errors = (of_domain["calibration_error"] for of_domain in by_domain.values())
            tests["calibration_error"] = statistics.fmean(errors)
    return scores | {f"test_{name}": score for name, score in tests.items()}


def _worst_classes(record: Record) -> dict[str, WorstClass]:
    found = {part: _typed(record, f"{part}_worst_class", dict | None) for part in ("val", "test")}
    return {
        part: WorstClass(_fraction(worst, "recall"), _typed(worst, "name", str))
        for part, worst in found.items()
        if worst
    }


def _test_scores(record: Record) -> dict[str, float]:
    calibration = _typed(record, "calibration", dict | None) or {}
    further = {name: record.get(f"test_{name}") for name in _FURTHER_SCORES}
    further["calibration_error"] = calibration.get("test_error_after")
    needed = {name: _fraction(record, f"test_{name}") for name in ("accuracy", record["metric"])}
    return _recorded(further) | needed


def _scores_on(record: Record, domain: str) -> dict[str, float]:
    if record["protocol"] != CHOSEN_DOMAINS:
        return _test_scores(record)
    stored = _typed(_typed(record, "test_by_domain", dict), domain, dict)
    of_the_only = _test_scores(record) if len(record["test_domains"]) == 1 else {}
    return of_the_only | _recorded(stored) | {"accuracy": _fraction(stored, "accuracy")}


def _recorded(scores: Record) -> dict[str, float]:
    return {
        name: score
        for name in _FURTHER_SCORES
        if isinstance(score := scores.get(name), int | float) and 0 <= score <= 1
    }


def _recipe(record: Record, name: str) -> Record:
    """A method may name an option as it likes, so one such as `metric` gets a prefix."""
    values = _typed(record, name, dict)
    reserved = set(_SETUP)
    if values.get("selection") == record["selection"]:  # the flag, and no option
        reserved.remove("selection")
    return {
        f"method_{key}" if key in reserved else key: _typed(values, key, int | float | str | None)
        for key in values
        if key != "seed"
    }


def _cache_size(record: Record) -> tuple[int, int] | None:
    if not record["cache_identity"]:
        return None
    cache = _typed(record, "cache", dict)
    return _typed(cache, "views", int), _typed(cache, "probes", int)


def _published_weights(record: Record) -> frozenset[str]:
    return frozenset(
        record[f"{weights}_hash"]
        for weights in ("weights", "anchor_weights")
        if record[f"{weights}_hash"] and record[f"{weights}_file"] is None
    )


def _typed(record: Record, name: str, kind: Any) -> Any:
    if name not in record:
        raise ValueError(f"{name} is missing")
    if not isinstance(record[name], kind):
        raise ValueError(f"{name} cannot be {record[name]!r}")
    return record[name]


def _fraction(record: Record, name: str) -> float:
    value: float = _typed(record, name, int | float)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value}, not between 0 and 1")
    return value
