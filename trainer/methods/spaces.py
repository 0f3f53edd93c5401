"""DomainBed's random search (Gulrajani and Lopez-Paz 2021), draw for draw."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.methods.base import Distribution, Method
from trainer.recipe import seed_hash

_COMMON: dict[str, Distribution] = {
    "lr": lambda random: 10 ** random.uniform(-5, -3.5),
    "batch_size": lambda random: int(2 ** random.uniform(3, 5.5)),
    "weight_decay": lambda random: 10 ** random.uniform(-6, -2),
    "dropout": lambda random: random.choice([0, 0.1, 0.5]),
}
_BY_BENCHMARK: dict[str | None, dict[str, Distribution]] = {
    "DomainNet": {"batch_size": lambda random: int(2 ** random.uniform(3, 5))}
}
_COMMON_NAMES = {"dropout": "resnet_dropout"}


def drawn(method: type[Method], benchmark: str | None, draw: int, trial: int) -> dict[str, Any]:
    """Settings and options, by name. Draw 0 is the defaults, and so gives none.

    Each value has a generator of its own, so a new option moves no other, and methods share draws.
    """
    if draw == 0:
        return {}
    seed, names = seed_hash(draw, trial), _COMMON_NAMES | _inherited(method, "search_names")
    values = {
        name: distribution(np.random.RandomState(seed_hash(seed, names.get(name, name))))
        for name, distribution in space_of(method, benchmark).items()
    }
    return {name: np.asarray(value).item() for name, value in values.items()}


def space_of(method: type[Method], benchmark: str | None = None) -> dict[str, Distribution]:
    space = _COMMON | _BY_BENCHMARK.get(benchmark, {}) | _inherited(method, "search_space")
    return {name: distribution for name, distribution in space.items() if distribution}


def _inherited(method: type[Method], attribute: str) -> dict[str, Any]:
    tables: list[Mapping[str, Any]] = [vars(parent).get(attribute, {}) for parent in method.__mro__]
    return {name: value for table in reversed(tables) for name, value in table.items()}
