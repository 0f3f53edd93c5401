"""What a report knows of one run, checked once so that a bad record can spoil nothing else."""

import json
import typing
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from trainer.recipe import Recipe
from trainer.runs.folder import Record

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
_RECIPE_TYPES = typing.get_type_hints(Recipe)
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
    benchmark: str | None
    images: int
    domains: list[str]
    test_domain: str
    seed: int
    setup: Record  # all that decides the result, but the seed and the held-out domain
    departures: Record  # the part of the recipe that is not the paper's, less the seed
    cache_size: tuple[int, int] | None  # views and probes, if the run read anchors or embeddings
    published_weights: frozenset[str]  # hashes that this run knows to come from no user's file
    scores: dict[str, float]  # 0 to 1; empty until finished

    @classmethod
    def from_record(cls, record: Record, path: Path, state: State) -> Self:
        """From a result or its heading. Raises ValueError for a key that is absent or unfit."""
        setup = {name: _typed(record, name, kind) for name, kind in _DECIDING.items()}
        setup |= _recipe(record, "recipe") | {"algorithm": _typed(record, "algorithm", str)}
        departures = _recipe(record, "departures")
        domains = _typed(record, "domains", list)
        test_domain = _typed(record, "test_domain", str)
        if not all(isinstance(domain, str) for domain in domains):
            raise ValueError("domains holds something other than names")
        if setup["protocol"] != "official" and test_domain not in domains:
            raise ValueError(f"test_domain {test_domain!r} is none of its domains")
        cache = _typed(record, "cache", dict) if setup["cache_identity"] else None
        scored = (*_TEST_SCORES, f"val_{setup['metric']}") if state is State.FINISHED else ()
        return cls(
            path=path,
            state=state,
            dataset=_typed(record, "dataset", str),
            benchmark=_typed(record, "benchmark", str | None),
            images=_typed(record, "images", int),
            domains=domains,
            test_domain=test_domain,
            seed=_typed(record, "seed", int),
            setup=setup,
            departures=departures,
            cache_size=None if cache is None else _cache_size(cache),
            published_weights=_published_weights(record),
            scores={name: _share(record, name) for name in scored},
        )

    @property
    def validation_score(self) -> float:
        return self.scores[f"val_{self.setup['metric']}"]

    def setup_key(self, *ignored: str) -> str:
        kept = {name: value for name, value in self.setup.items() if name not in ignored}
        return json.dumps(kept, sort_keys=True)


def _typed(record: Record, name: str, kind: Any) -> Any:
    if name not in record:
        raise ValueError(f"{name} is missing")
    value = record[name]
    if kind is float and type(value) is int:
        return float(value)
    if not isinstance(value, kind):
        raise ValueError(f"{name} cannot be {value!r}")
    return value


def _share(record: Record, name: str) -> float:
    value: float = _typed(record, name, float)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value}, not between 0 and 1")
    return value


def _recipe(record: Record, name: str) -> Record:
    values = _typed(record, name, dict)
    return {
        field: _typed(values, field, _RECIPE_TYPES.get(field, object))
        for field in values
        if field != "seed"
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
