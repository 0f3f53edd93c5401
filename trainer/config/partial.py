"""The defaults of partial fine-tuning: of --tune-last, and of --lora with or without it.

The length of such a run and its warm-up follow from the dataset, in `length.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from featcache.backbones.patches import free_patches
from featcache.errors import SettingsError
from trainer.config.networks import Networks
from trainer.config.settings import TrainSettings
from trainer.methods.base import Method, Needs

_BLOCKS_LR, _LORA_LR = 3e-5, 5e-4
_CLASSIFIER_RATE = 10  # the blocks' own rate is too low to fit a classifier
_DROPPED_SHARE = 0.5
_FEWEST_PATCHES = 196  # to drop any by default: 224 px in patches of 16


def partial_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """In place of the recipe's own. A benchmark's and a method's come before them."""
    if not (given.get("lora") or given.get("tune_last")):
        return {}
    lr = _LORA_LR if given.get("lora") else _BLOCKS_LR
    return {"lr": lr, "probe_init": not given.get("init")}


def with_dropped_patches(
    settings: TrainSettings, needs: Needs, networks: Networks
) -> TrainSettings:
    """The plain images' tokens have no other augmentation."""
    if settings.drop_patches:
        _check_can_drop(needs, networks)
    elif settings.drop_patches is None and networks.stored_views == 0:
        patches = free_patches(networks.for_checks)
        if patches and patches.total >= _FEWEST_PATCHES:
            return dataclasses.replace(settings, drop_patches=_DROPPED_SHARE)
    return settings


def _check_can_drop(needs: Needs, networks: Networks) -> None:
    if not networks.reads_tokens:
        reason = "it acts on stored tokens, and this run reads none"
    elif needs.anchors:
        reason = "the method's anchors are of whole images"
    elif free_patches(networks.for_checks) is None:
        reason = f"it takes a plain ViT, and {networks.for_checks.name} needs every position"
    else:
        return
    raise SettingsError(f"Leave --drop-patches out: {reason}.")


def set_classifier_rate(method: Method) -> None:
    """Unless the method has its own."""
    recipe = method.recipe
    has_classifier = any(name.startswith("classifier") for name, _ in method.named_parameters())
    if recipe.tune_last and has_classifier and not (recipe.lora or recipe.probe_init):
        method.rate_factors = {"classifier": _CLASSIFIER_RATE} | method.rate_factors
