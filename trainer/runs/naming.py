"""How a run is named. Finished runs are found by their names, so nothing here may change.

A name ends in a hash of JSON whose keys are not sorted, so their order is stored data too. A new
setting or option needs no edit here: it enters the hash only when it is not at its default.
"""

import re
from collections.abc import Mapping
from typing import Any

from featcache.hashing import digest

# The keys of a run's record that decide its result, with their types.
DECIDING: dict[str, Any] = {
    "images_hash": str,
    "decoding": str,
    "protocol": str,
    "test_domain": str,
    "backbone": str,
    "weights_hash": str,
    "image_size": int,
    "precision": str,
    "anchors": str,
    "anchor_weights_hash": str | None,
    "cache_identity": str | None,
    "recipe": dict,
}
_CHOSEN_DOMAINS = ("train_domains", "test_domains")  # absent unless the user chose them

# In the hash wherever they have an effect, even at their defaults.
_ALWAYS = (
    *("algorithm", "steps", "batch_size", "eval_every", "seed", "lr", "label_ratio", "augment"),
    *("tolerance", "probe_init", "track_test", "cdc", "pma", "gt", "w_cdc", "w_pma", "w_gt"),
    *("temperature", "pma_temperature", "head_layers", "positives", "gt_view", "anchor_backbone"),
    *("paper_lambda", "paper_beta", "pcl_width", "pcl_alignment"),
)
# After a method's other options, which are sorted.
_LAST = (
    *("optimizer", "weight_decay", "dropout", "schedule", "warmup", "selection", "flip"),
    *("train_only", "domains_per_step"),
)
_MOST_SWITCHES = 5
_LONGEST_WORD = 24


def recorded_recipe(values: Mapping[str, Any], neutral: Mapping[str, Any]) -> dict[str, Any]:
    """Settings and options in their stored order, less the settings at their `neutral` values."""
    others = sorted(values.keys() - {*_ALWAYS, *_LAST})
    ordered = {name: values[name] for name in (*_ALWAYS, *others, *_LAST) if name in values}
    return without_defaults(ordered, neutral)


def without_defaults(recipe: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in recipe.items()
        if name in _ALWAYS or name not in defaults or value != defaults[name]
    }


def name_words(
    dataset: str, deciding: Mapping[str, Any], departures: Mapping[str, Any]
) -> list[str]:
    """As the user spelt them."""
    recipe = deciding["recipe"]
    switches = [f"no_{name}" for name, value in departures.items() if value is False]
    words = [dataset, recipe["algorithm"], *switches[:_MOST_SWITCHES]]
    return [*words, deciding["test_domain"], f"seed{recipe['seed']}"]


def run_name(dataset: str, deciding: Mapping[str, Any], departures: Mapping[str, Any]) -> str:
    """Such as `PACS-dccl-no_gt-sketch-seed0-1a2b3c4d5e`."""
    words = name_words(dataset, deciding, departures)
    readable = "-".join(re.sub(r"[^\w-]+", "_", word).strip("-")[:_LONGEST_WORD] for word in words)
    hashed = {name: deciding[name] for name in DECIDING}
    hashed |= {name: deciding[name] for name in _CHOSEN_DOMAINS if name in deciding}
    return f"{readable}-{digest(hashed)[:10]}"
