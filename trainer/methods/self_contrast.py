"""SWAD with a contrast whose only positive is the image's other view, as in SimCLR."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.losses.contrast import supervised_contrast
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes, encode_each
from trainer.methods.heads import projection_head
from trainer.recipe import Recipe


class SelfContrast(Method):
    """SWAD, with contrast between two views of each image."""

    @dataclass(frozen=True)
    class Config:
        w_cdc: float = 1.0
        temperature: float = 0.1
        head_layers: int = 1

    benchmark_defaults: ClassVar = {
        name: {"head_layers": 2} for name in ("TerraIncognita", "DomainNet")
    }
    title = "Self-Contrast"
    compiles_whole = True

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.head = projection_head(sizes.backbone.width, recipe.head_layers)
        self.weights = {"cdc": recipe.w_cdc}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(fresh_views=2)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        first, second = (view.embedding for view in encode_each(encode, batch.fresh))
        itself = torch.eye(len(first), dtype=torch.bool, device=first.device)
        return {
            "ce": F.cross_entropy(self.classifier(first), batch.labels),
            "cdc": supervised_contrast(
                self.head(first), self.head(second), itself, self.recipe.temperature
            ),
        }
