"""SWAD with a contrast whose only positive is the image's other view, as in SimCLR."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from featcache.settings import setting as option
from trainer.losses.contrast import supervised_contrast
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes
from trainer.methods.heads import projection_head
from trainer.recipe import Recipe


class SelfContrast(Method):
    """SWAD, with contrast between two views of each image."""

    @dataclass(frozen=True)
    class Config:
        w_cdc: float = option(1.0, "The contrast's weight.", above=0)
        temperature: float = option(0.1, "The contrast's temperature.", above=0)
        head_layers: int = option(1, "Layers of the projection head.", minimum=1, maximum=2)

    benchmark_defaults: ClassVar = {
        name: {"head_layers": 2} for name in ("TerraIncognita", "DomainNet")
    }
    compiles_whole = True

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.head = projection_head(sizes.backbone.width, self.config.head_layers)
        self.weights = {"cdc": self.config.w_cdc}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(fresh_views=2)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        first, second = (view.embedding for view in encode.each(batch.fresh))
        itself = torch.eye(len(first), dtype=torch.bool, device=first.device)
        return {
            "ce": F.cross_entropy(self.classifier(first), batch.labels),
            "cdc": supervised_contrast(
                self.head(first), self.head(second), itself, self.config.temperature
            ),
        }
