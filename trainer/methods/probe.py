"""The linear probe. It takes no steps: `trainer/engine/probe.py` fits it to a cache."""

from typing import ClassVar

from trainer.methods.base import Method
from trainer.recipe import RECIPE_DEFAULTS, Recipe


class Probe(Method):
    """A linear classifier on a cache's embeddings, as `dccl probe` fits it."""

    selection = "validation"
    recipe_defaults: ClassVar = {"steps": 0}

    @classmethod
    def settings_without_effect(cls, recipe: Recipe) -> set[str]:
        of_the_split = {"algorithm", "seed", "label_ratio", "track_test"}
        return {*RECIPE_DEFAULTS, "epochs", "init", "teacher"} - of_the_split
