"""A random search draws what DomainBed's does."""

from typing import ClassVar

import pytest

from trainer import Erm
from trainer.methods.spaces import drawn
from trainer.recipe import seed_hash

COMMON = {"lr": 2.702893e-5, "batch_size": 39, "weight_decay": 4.483288e-4, "dropout": 0.5}


class Mine(Erm):
    search_space: ClassVar = {
        "gamma": lambda random: 10 ** random.uniform(-1, 1),
        "batch_size": None,
    }
    search_names: ClassVar = {"gamma": "mmd_gamma"}


class Heir(Mine):
    search_space: ClassVar = {"kind": lambda random: random.choice(["this", "that"])}


def test_the_draws_are_domainbeds():
    assert seed_hash(1, 0) == 785910682
    assert drawn(Erm, "PACS", 1, 0) == pytest.approx(COMMON, rel=1e-6)
    assert drawn(Erm, "PACS", 0, 2) == {}
    assert drawn(Erm, "PACS", 1, 1) != drawn(Erm, "PACS", 1, 0)
    assert max(drawn(Erm, "DomainNet", draw, 0)["batch_size"] for draw in range(1, 20)) < 32


def test_a_method_adds_to_its_ancestors_space_and_moves_no_other_draw():
    values = drawn(Heir, None, 1, 0)
    assert {type(value) for value in values.values()} == {float, str}
    assert values.pop("kind") in ("this", "that")
    expected = {name: COMMON[name] for name in COMMON if name != "batch_size"}
    assert values == pytest.approx(expected | {"gamma": 1.422757}, rel=1e-6)
