"""MIRO (Cha et al. 2022): CE and GT on one view."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from featcache.settings import setting as option
from trainer.losses.transformation import Variances, gaussian_transformation
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes
from trainer.recipe import Recipe


class Miro(Method):
    """Cross-entropy, with feature maps held near the pre-trained ones (Cha et al. 2022)."""

    @dataclass(frozen=True)
    class Config:
        w_gt: float = option(0.1, "GT's weight.", above=0)

    benchmark_defaults: ClassVar = {"PACS": {"w_gt": 0.01}, "VLCS": {"w_gt": 0.01}}
    compiles_whole = True

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.variances = Variances(sizes.backbone.taps.values())
        self.weights = {"gt": self.config.w_gt}
        self.rate_factors = {"variances": 10}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        # The classifier sees stored views alone, so it runs out of augmentation early.
        return Needs(fresh_views=0, anchors=True, reuse_limit=10)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        assert batch.anchored is not None
        embedding, maps = encode(batch.anchored.images)
        squares = batch.anchored.anchors.squared_differences(maps)
        return {
            "ce": F.cross_entropy(self.classifier(embedding), batch.labels),
            "gt": gaussian_transformation(squares, self.variances()),
        }
