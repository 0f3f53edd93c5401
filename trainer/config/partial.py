"""The defaults of partial fine-tuning: of --tune-last, and of --lora with or without it.

The length of such a run and its warm-up follow from the dataset, in `length.py`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer.methods.base import Method


class Defaults(NamedTuple):
    lr: float
    classifier_rate: float  # a factor on `lr`, unless the method has its own
    probe_init: bool


LAST_BLOCKS = Defaults(lr=5e-5, classifier_rate=10, probe_init=True)
LORA = Defaults(lr=5e-4, classifier_rate=1, probe_init=True)


def partial_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """In place of the recipe's own. A benchmark's and a method's come before them."""
    if not (given.get("lora") or given.get("tune_last")):
        return {}
    defaults = LORA if given.get("lora") else LAST_BLOCKS
    return {"lr": defaults.lr, "probe_init": defaults.probe_init and not given.get("init")}


def set_classifier_rate(method: Method) -> None:
    has_classifier = any(name.startswith("classifier") for name, _ in method.named_parameters())
    if method.recipe.is_partial and has_classifier:
        defaults = LORA if method.recipe.lora else LAST_BLOCKS
        method.rate_factors = {"classifier": defaults.classifier_rate} | method.rate_factors
