"""Our definition of the appendix's SwAV (after Caron et al. 2020): a sibling of `self-contrast`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.methods import Batch, Encode, Recipe, SelfContrast, Sizes, option
from trainer.methods.heads import head_width

_SMOOTHING = 0.05
_ROUNDS = 3


class Swav(SelfContrast):
    """Our definition: predicts the cluster of an image's other view."""

    @dataclass(frozen=True)
    class Config(SelfContrast.Config):
        prototypes: int = option(300, "The clusters.", minimum=1, maximum=2**16)
        frozen_steps: int = option(300, "The first steps, in which they stay put.", minimum=0)

    step_options = ("frozen_steps",)

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        width = head_width(sizes.backbone.width)
        self.prototypes = nn.Parameter(F.normalize(torch.randn(self.config.prototypes, width)))
        self.weights = {"swapped": self.config.w_cdc}

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        views = [view.embedding for view in encode.each(batch.fresh)]
        with torch.set_grad_enabled(batch.step >= self.config.frozen_steps):
            prototypes = F.normalize(self.prototypes)
        scores = [F.normalize(self.head(view)) @ prototypes.T for view in views]
        targets = torch.cat([codes(view.detach()) for view in reversed(scores)])
        return {
            "ce": F.cross_entropy(self.classifier(views[0]), batch.labels),
            "swapped": F.cross_entropy(torch.cat(scores) / self.config.temperature, targets),
        }


def codes(scores: Tensor) -> Tensor:
    """Sinkhorn's soft assignment of (B, prototypes), which uses the prototypes about evenly."""
    shares = (scores / _SMOOTHING).exp()
    for _ in range(_ROUNDS):
        shares = shares / shares.sum(dim=0, keepdim=True)
        shares = shares / shares.sum(dim=1, keepdim=True)
    return shares
