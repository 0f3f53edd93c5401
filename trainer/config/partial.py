"""The defaults of partial fine-tuning: of --tune-last, and of --lora with or without it.

The length of such a run and its warm-up follow from the dataset, in `length.py`.
"""

from collections.abc import Mapping
from typing import Any

from trainer.methods.base import Method

_BLOCKS_LR, _LORA_LR = 3e-5, 5e-4
_CLASSIFIER_RATE = 10  # the blocks' own rate is too low to fit a classifier


def partial_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """In place of the recipe's own. A benchmark's and a method's come before them."""
    if not (given.get("lora") or given.get("tune_last")):
        return {}
    lr = _LORA_LR if given.get("lora") else _BLOCKS_LR
    return {"lr": lr, "probe_init": not given.get("init")}


def set_classifier_rate(method: Method) -> None:
    """Unless the method has its own."""
    recipe = method.recipe
    has_classifier = any(name.startswith("classifier") for name, _ in method.named_parameters())
    if recipe.tune_last and has_classifier and not (recipe.lora or recipe.probe_init):
        method.rate_factors = {"classifier": _CLASSIFIER_RATE} | method.rate_factors
