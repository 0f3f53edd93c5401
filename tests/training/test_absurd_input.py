"""Sizes that no one means get a quick refusal, and never a traceback."""

from pathlib import Path

import pytest

from trainer.method_table import METHODS
from trainer.methods.options import options_of
from trainer.methods.registry import config_class, find_method

# These count steps, so any size is harmless.
STEP_COUNTS = {"anneal_steps", "frozen_steps", "turns", "warm_start", "average_from"}
STEP_COUNTS |= {"meta_steps", "discovery_steps"}
LARGE = """
from dataclasses import dataclass

import torch

from trainer import option
from trainer.methods.erm import Erm


class Large(Erm):
    @dataclass(frozen=True)
    class Config:
        rows: int = option(1, "Of a table.")

    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        self.register_buffer("table", torch.zeros(self.config.rows, 100_000))
"""


def test_every_option_that_is_a_size_has_a_limit():
    unlimited = {
        name
        for method in METHODS
        for name, option in options_of(config_class(find_method(method).method)).items()
        if option.kind is int and option.rule.maximum is None
    }
    assert unlimited == STEP_COUNTS


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("100000000000", "at most 1048576"),
        ("9" * 5000, "a whole number"),
        ("0x" + "f" * 5000, "a whole number"),
        ("-" * 50_000 + "1", "a whole number"),
        ("{[]}", "a whole number"),
    ],
    ids=["large", "digits", "hexadecimal", "nested", "unhashable"],
)
def test_an_absurd_option_is_refused(dccl, shared_cache, value, cause):
    refused = dccl("train", cache=shared_cache, algorithm="moco", set=f"queue={value}", fails=True)
    assert f"must be {cause}" in refused.err


@pytest.mark.parametrize("rows", [10**11, 10**18])
def test_a_users_method_that_cannot_fit_names_its_options(dccl, shared_cache, brief, rows):
    Path("large.py").write_text(LARGE)
    flags = brief | {"cache": shared_cache, "algorithm": "large.py", "set": f"rows={rows}"}
    refused = dccl("train", fails=True, **flags)
    assert "too large" in refused.err
    assert f"rows={rows}" in refused.err
    assert not Path("runs").exists()


@pytest.mark.parametrize("words", [["sweep"], ["train", "--config"]])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr = " + "[" * 5000 + "]" * 5000, "over 16 deep"),
        ("lr" + ".a" * 900 + " = 1", "over 16 deep"),
        ("steps = " + "9" * 5000, "more than 64 bits"),
        ("steps = 0x" + "f" * 5000, "more than 64 bits"),
    ],
    ids=["lists", "tables", "digits", "hexadecimal"],
)
def test_an_absurd_file_is_refused(dccl, words, text, cause):
    Path("odd.toml").write_text(text)
    assert cause in dccl(*words, "odd.toml", fails=True).err
