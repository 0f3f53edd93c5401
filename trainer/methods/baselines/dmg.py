"""Domain-specific masks for generalization (Chattopadhyay et al. 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.methods import Batch, Encode, Erm, Needs, Recipe, Sizes, option
from trainer.methods.stages import edited, stage_names

_EPSILON = 1e-6


class Dmg(Erm):
    """Learns which channels each source uses, and averages them (Chattopadhyay et al. 2020)."""

    @dataclass(frozen=True)
    class Config:
        w_overlap: float = option(0.1, "The weight of the masks' overlap.", minimum=0)
        w_size: float = option(0.0, "The weight of the masks' sum.", minimum=0)

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.sites = stage_names(recipe, sizes)[1:3]
        widths = [*(sizes.backbone.taps[site] for site in self.sites), sizes.backbone.width]
        self.mask_logits = nn.ParameterList(
            torch.rand(len(sizes.sources), width) for width in widths
        )
        self.weights = {"overlap": self.config.w_overlap, "size": self.config.w_size}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        reason = "it trains masks on the maps of the middle stages"
        return Needs(sources=2, every_source=True, eager_backbone=True, whole_network=reason)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        chances = [logits.sigmoid() for logits in self.mask_logits]
        masks = [_drawn(chance.index_select(0, batch.sources)) for chance in chances]
        return {
            "ce": F.cross_entropy(self._logits(encode, batch.fresh[0], masks), batch.labels),
            "overlap": torch.stack([overlap(chance) for chance in chances]).sum(),
            "size": torch.cat(chances, dim=1).sum(),
        }

    def predict_logits(self, encode: Encode, images: Tensor) -> Tensor:
        by_source = zip(*(logits.sigmoid()[:, None] for logits in self.mask_logits), strict=True)
        return torch.stack([self._logits(encode, images, masks) for masks in by_source]).mean(dim=0)

    def _logits(self, encode: Encode, images: Tensor, masks: Sequence[Tensor]) -> Tensor:
        *of_stages, of_embedding = masks
        edits = [partial(torch.mul, other=mask[..., None, None]) for mask in of_stages]
        with edited(encode.backbone, dict(zip(self.sites, edits, strict=True))):
            logits: Tensor = self.classifier(encode(images).embedding * of_embedding)
        return logits


def overlap(chances: Tensor) -> Tensor:
    """Of (sources, C): the soft intersection over union, as a mean over pairs of sources."""
    both, sums = chances @ chances.T, chances.sum(dim=1)
    ratios = (both + _EPSILON) / (sums[:, None] + sums - both + _EPSILON)
    return 2 * ratios.triu(diagonal=1).sum() / (len(chances) * (len(chances) - 1))


def _drawn(chances: Tensor) -> Tensor:
    """Zeros and ones, with the gradient of their chances."""
    return (torch.rand_like(chances) < chances) + (chances - chances.detach())
