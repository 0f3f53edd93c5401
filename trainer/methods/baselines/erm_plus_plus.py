"""ERM++ (Teterwak et al. 2023), less its longer training and its second run on all the data."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.methods import Batch, Encode, Erm, Optimizers, Recipe, Sizes, option

_WARM_START = 500  # of 5,000 steps


class ErmPlusPlus(Erm):
    """Better weights, a warm start, live batch norm and a running mean (Teterwak et al. 2023)."""

    @dataclass(frozen=True)
    class Config:
        warm_start: int | None = option(
            None, "Steps of the classifier alone: 500, or a tenth of a shorter run.", minimum=0
        )
        average_from: int | None = option(
            None, "Steps before the mean begins: 600, or 12% of a shorter run.", minimum=0
        )

    default_backbone = "resnet50.ram_in1k"
    live_batch_norm = True
    selection = "best-average"

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.warm_start = self.config.warm_start
        if self.warm_start is None:
            self.warm_start = min(_WARM_START, _WARM_START * recipe.steps // Recipe.steps)
        if self.config.average_from is not None:
            self.average_from = self.config.average_from

    @classmethod
    def settings_without_effect(cls, recipe: Recipe) -> set[str]:
        is_averaged = (recipe.selection or cls.selection) == "best-average"
        return super().settings_without_effect(recipe) | (
            set() if is_averaged else {"average_from"}
        )

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        with torch.set_grad_enabled(batch.step >= self.warm_start):
            embeddings = encode(batch.fresh[0]).embedding
        return {"ce": F.cross_entropy(self.classifier(embeddings), batch.labels)}

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        if batch.step == self.warm_start:
            optimizers.reset()
        return super().train_step(encode, batch, optimizers)
