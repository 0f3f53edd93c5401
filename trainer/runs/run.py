"""What a run's folder says of it, checked once so that a bad record can spoil nothing else."""

import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from trainer.recipe import CHOSEN_DOMAINS
from trainer.runs.folder import Record, RunError, RunFolder

# With the recipe, these decide a result. Runs are pooled only if they agree in all of them.
_DECIDING: dict[str, Any] = {
    "images_hash": str,
    "decoding": str,
    "protocol": str,
    "selection": str,
    "metric": str,
    "backbone": str,
    "weights_hash": str,
    "image_size": int,
    "precision": str,
    "anchors": str,
    "anchor_weights_hash": str | None,
    "cache_identity": str | None,
}

_FACTS = ("dataset", "benchmark", "images", "test_domain", "seed", "steps")
_TEST_SCORES = ("test_accuracy", "test_macro_f1", "test_worst_domain_accuracy")


class State(StrEnum):
    """In order of progress, furthest first."""

    FINISHED = "finished"
    UNFINISHED = "unfinished"
    PLANNED = "planned"
    ABSENT = "absent"


@dataclass(frozen=True, kw_only=True)
class Run:
    path: Path
    state: State
    dataset: str
    source: str  # the dataset's folder; empty in the oldest records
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
    searches: frozenset[str]  # those that it competes in
    scores: dict[str, float]  # 0 to 1; empty until finished
    test_by_domain: dict[str, float]  # accuracy; empty until finished
    record: Record  # as it was read
    is_also_plain: bool = False  # a copy of it is in no search

    @classmethod
    def read(cls, folder: RunFolder, heading: Record | None = None) -> Self:
        """From its result, else from the `heading` that it was planned with, else its settings."""
        if folder.is_finished:
            state, record = State.FINISHED, folder.read_result()
        else:
            state = State.UNFINISHED if folder.has_begun else State.PLANNED
            record = heading or folder.read_settings()
        try:
            return cls._checked(folder, state, record)
        except (ValueError, TypeError) as error:
            raise RunError(
                f"The record of {folder.path} is damaged: {error}. Copy it again, or remove the "
                "run and train it again."
            ) from error

    @classmethod
    def _checked(cls, folder: RunFolder, state: State, record: Record) -> Self:
        facts = {name: _typed(record, name, cls.__annotations__[name]) for name in _FACTS}
        domains = _typed(record, "domains", list)
        setup = setup_of(record)
        if not all(isinstance(domain, str) for domain in domains):
            raise ValueError("domains holds something other than names")
        if setup["protocol"] == "leave-one-out" and facts["test_domain"] not in domains:
            raise ValueError(f"test_domain {facts['test_domain']!r} is none of its domains")
        cache = _typed(record, "cache", dict) if setup["cache_identity"] else None
        tested = () if setup["protocol"] == "all-domains" else _TEST_SCORES
        scored = (*tested, "val_accuracy", f"val_{setup['metric']}")
        sources, targets = _domains(record)
        scores = {name: _share(record, name) for name in scored if state is State.FINISHED}
        return cls(
            **facts,
            train_domains=sources,
            test_domains=targets,
            domains=domains,
            source=str(record.get("source", "")),
            path=folder.path,
            state=state,
            setup=setup,
            departures=_recipe(record, "departures"),
            cache_size=None if cache is None else _cache_size(cache),
            published_weights=_published_weights(record),
            searches=folder.searches,
            scores=scores,
            test_by_domain={name: _accuracy_on(record, name) for name in targets if scores},
            record=record,
        )

    @property
    def validation_score(self) -> float:
        return self.scores[f"val_{self.setup['metric']}"]

    @property
    def split(self) -> str:
        """Its column in a table: the held-out domain, or such as `photo → the rest`."""
        if self.setup["protocol"] != CHOSEN_DOMAINS:
            return self.test_domain
        rest = len(self.domains) - len(self.train_domains)
        targets = "the rest" if len(self.test_domains) == rest > 1 else "+".join(self.test_domains)
        return f"{'+'.join(self.train_domains)} → {targets}"

    @property
    def table_key(self) -> tuple[str, str, int]:
        """Runs compare only on the same images, under one protocol, from as many sources."""
        return self.setup["images_hash"], self.setup["protocol"], len(self.train_domains)

    def setup_key(self, *ignored: str) -> str:
        return key_of({name: value for name, value in self.setup.items() if name not in ignored})


def setup_of(record: Record) -> Record:
    setup = {name: _typed(record, name, kind) for name, kind in _DECIDING.items()}
    return setup | _recipe(record, "recipe") | {"algorithm": _typed(record, "algorithm", str)}


def key_of(setup: Record) -> str:
    # A rate of 1 is a rate of 1.0.
    floats = {name: float(value) for name, value in setup.items() if type(value) is int}
    return json.dumps(setup | floats, sort_keys=True)


def _domains(record: Record) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those trained on, and those tested on."""
    known, held_out = record["domains"], record["test_domain"]
    if record["protocol"] == "leave-one-out":
        return tuple(name for name in known if name != held_out), (held_out,)
    if record["protocol"] != CHOSEN_DOMAINS:
        return (), ()
    sources, targets = (_typed(record, name, list) for name in ("train_domains", "test_domains"))
    if not (sources and targets and all(name in known for name in sources + targets)):
        raise ValueError("train_domains and test_domains must name some of its domains")
    return tuple(sources), tuple(targets)


def _accuracy_on(record: Record, domain: str) -> float:
    if record["protocol"] != CHOSEN_DOMAINS:
        return _share(record, "test_accuracy")
    return _share(_typed(_typed(record, "test_by_domain", dict), domain, dict), "accuracy")


def _typed(record: Record, name: str, kind: Any) -> Any:
    if name not in record:
        raise ValueError(f"{name} is missing")
    if not isinstance(record[name], kind):
        raise ValueError(f"{name} cannot be {record[name]!r}")
    return record[name]


def _share(record: Record, name: str) -> float:
    value: float = _typed(record, name, int | float)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value}, not between 0 and 1")
    return value


def _recipe(record: Record, name: str) -> Record:
    """A method may name an option as it likes, such as `metric`."""
    values = _typed(record, name, dict)
    ours = {"selection"} if values.get("selection") == record["selection"] else set()
    taken = _DECIDING.keys() - ours
    return {
        f"method_{key}" if key in taken else key: _typed(values, key, int | float | str | None)
        for key in values
        if key != "seed"
    }


def _cache_size(cache: Record) -> tuple[int, int]:
    return _typed(cache, "views", int), _typed(cache, "probes", int)


def _published_weights(record: Record) -> frozenset[str]:
    """A record that does not say where its weights came from vouches for nothing."""
    return frozenset(
        record[f"{weights}_hash"]
        for weights in ("weights", "anchor_weights")
        if record[f"{weights}_hash"] and record.get(f"{weights}_file", "unknown") is None
    )
