"""DCCL with a VAE in the place of GT, which `hfvae` and `introvae` both are."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from featcache.anchors.interface import Anchors
from trainer.losses.generative import GenerativeLoss
from trainer.methods import Dccl, Recipe, Sizes
from trainer.methods.dccl_paper import STAGES


class GenerativeDccl(Dccl):
    vae: ClassVar[type[GenerativeLoss]]

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.generative = self.vae(list(sizes.backbone.taps.values())[-STAGES:])
        self.rate_factors["generative.variances"] = self.rate_factors.pop("variances")
        del self.variances

    def _transformation(self, maps: Sequence[Tensor], anchors: Anchors) -> Tensor:
        loss: Tensor = self.generative(maps[-STAGES:], anchors)
        return loss
