"""SWAD with a contrast whose only positive is the image's other view, as in SimCLR."""

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.losses.contrast import supervised_contrast
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes, traceable
from trainer.methods.heads import projection_head
from trainer.recipe import Recipe


class SelfContrast(Method):
    options = ("w_cdc", "temperature", "head_layers")

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.head = projection_head(sizes.backbone.width, recipe.head_layers)
        self.weights = {"cdc": recipe.w_cdc}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(fresh_views=2)

    @traceable
    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        first, second = (view.embedding for view in encode.each(batch.fresh))
        itself = torch.eye(len(first), dtype=torch.bool, device=first.device)
        return {
            "ce": F.cross_entropy(self.classifier(first), batch.labels),
            "cdc": supervised_contrast(
                self.head(first), self.head(second), itself, self.recipe.temperature
            ),
        }
