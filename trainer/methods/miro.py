"""MIRO (Cha et al. 2022): CE and GT on one view."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional as F

from trainer.losses.transformation import Variances, gaussian_transformation
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes, traceable
from trainer.recipe import Recipe


class Miro(Method):
    options = ("w_gt",)

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.variances = Variances(sizes.backbone.taps.values())
        self.weights = {"gt": recipe.w_gt}
        self.rate_factors = {"variances": 10}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        # The classifier sees stored views alone, so it runs out of augmentation early.
        return Needs(fresh_views=0, anchors=True, reuse_limit=10)

    @classmethod
    def defaults(cls, paper: Mapping[str, int | float]) -> Mapping[str, int | float]:
        return {**paper, "w_gt": paper.get("miro_w_gt", 0.1)}

    @traceable
    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        assert batch.anchored is not None
        embedding, maps = encode(batch.anchored.images)
        squares = batch.anchored.anchors.squared_differences(maps)
        return {
            "ce": F.cross_entropy(self.classifier(embedding), batch.labels),
            "gt": gaussian_transformation(squares, self.variances()),
        }
