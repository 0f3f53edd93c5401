"""SelfReg (Kim et al. 2021), as DomainBed runs it: without weight averaging."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.methods import Batch, Encode, Erm, Recipe, Sizes, option
from trainer.methods.sampling import beta, permutation

_FEATURE_WEIGHT = 0.3
_RESNET50_WIDTH = 2048


class SelfReg(Erm):
    """Draws embeddings and logits to those of classmates, and their blends (Kim et al. 2021)."""

    @dataclass(frozen=True)
    class Config:
        head_rate: float = option(
            1.0, "A factor on the head's rate; DomainBed's program has 0.", minimum=0
        )

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        width = sizes.backbone.width
        hidden = width if width == _RESNET50_WIDTH else 2 * width
        self.head = nn.Sequential(
            *(nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, width), nn.BatchNorm1d(width)),
        )
        self.rate_factors = {"head": self.config.head_rate}

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        embeddings = encode(batch.fresh[0]).embedding
        logits, projected = self.classifier(embeddings), self.head(embeddings)
        share = beta(0.5, (), logits.device)
        orders = [within_classes(batch.labels) for _ in range(2)]

        def distance(rows: Tensor, targets: Tensor) -> Tensor:
            first, second = (targets.index_select(0, order) for order in orders)
            return F.mse_loss(rows, second.lerp(first, share)).lerp(F.mse_loss(rows, first), share)

        ce = F.cross_entropy(logits, batch.labels)
        distances = distance(logits, logits) + _FEATURE_WEIGHT * distance(embeddings, projected)
        return {"ce": ce, "selfreg": ce.detach().clamp(max=1) * distances}


def within_classes(labels: Tensor) -> Tensor:
    """A random permutation that moves each image within its class."""
    shuffle = permutation(len(labels), labels.device)
    partners = shuffle[labels[shuffle].argsort(stable=True)]
    return torch.empty_like(labels).scatter(0, labels.argsort(), partners)
