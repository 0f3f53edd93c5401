"""Methods' options as Python gives them: by keyword, and with limits of any kind of number."""

import dataclasses
import math

import pytest

from featcache.errors import BadValueError
from trainer import TrainSettings, option
from trainer.methods.options import options_of


def test_replace_changes_an_option_that_was_given():
    settings = TrainSettings(dataset="any", w_gt=0.1, pma=False)
    assert dataclasses.replace(settings, w_gt=0.2).options == {"w_gt": 0.2, "pma": False}
    assert dataclasses.replace(settings, w_gt=None).options == {"pma": False}


@pytest.mark.parametrize(
    ("limits", "refused", "message"),
    [
        ({"above": 0.5, "maximum": math.inf}, 0, "above 0,"),
        ({"minimum": 0.5, "choices": [1, 2]}, 0, "at least 1,"),
        ({"minimum": -math.inf, "maximum": 1.5}, 2, "at most 1,"),
    ],
)
def test_a_whole_number_may_have_limits_that_are_not_whole(limits, refused, message):
    @dataclasses.dataclass(frozen=True)
    class Config:
        layers: int = option(1, "Layers.", **limits)

    layers = options_of(Config)["layers"]
    assert layers.checked(1, "layers") == 1
    with pytest.raises(BadValueError, match=message):
        layers.checked(refused, "layers")


def test_a_limit_is_named_as_it_was_written():
    with pytest.raises(BadValueError, match=r"--dropout must be at most 0\.95, not 1"):
        TrainSettings(dataset="any", dropout=1)
