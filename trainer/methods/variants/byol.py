"""Our definition of the appendix's BYOL (after Grill et al. 2020): a sibling of `self-contrast`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone
from trainer.methods import Batch, Encode, Needs, Optimizers, Recipe, Sizes, Swad, option
from trainer.methods.heads import head_width, projection_head
from trainer.methods.momentum import MomentumEncoder


class Byol(Swad):
    """Our definition: predicts what a momentum encoder makes of an image's other view."""

    @dataclass(frozen=True)
    class Config:
        w_cdc: float = option(1.0, "The prediction's weight.", above=0)
        momentum: float = option(
            0.996, "Of the momentum encoder; it rises to 1.", minimum=0, maximum=1
        )

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        width = head_width(sizes.backbone.width)
        self.head = projection_head(sizes.backbone.width, layers=2)
        self.predictor = nn.Sequential(
            nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width)
        )
        self.weights = {"prediction": self.config.w_cdc}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(fresh_views=2)

    def edit_backbone(self, backbone: Backbone) -> None:
        self.slow = MomentumEncoder(backbone, self.head)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        views = [view.embedding for view in encode.each(batch.fresh)]
        predictions = torch.cat([self.predictor(self.head(view)) for view in views])
        targets = torch.cat([self.slow(encode, images) for images in reversed(batch.fresh)])
        return {
            "ce": F.cross_entropy(self.classifier(views[0]), batch.labels),
            "prediction": 2 - 2 * F.cosine_similarity(predictions, targets).mean(),
        }

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        terms = super().train_step(encode, batch, optimizers)
        self.slow.follow(encode.backbone, self.head, self.momentum_at(batch.step))
        return terms

    def momentum_at(self, step: int) -> float:
        remaining = (1 + math.cos(math.pi * step / self.recipe.steps)) / 2
        return float(1 - (1 - self.config.momentum) * remaining)
