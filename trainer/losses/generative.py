"""The generative loss as the DCCL paper prints it (equation 5): a small VAE on each stage.

The paper leaves the decoder, the prior and the scaling open. Here they are a linear map at each
position, a unit normal, and means over elements.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from featcache.anchors.interface import Anchors
from trainer.losses.transformation import Variances


class GenerativeLoss(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.variances = Variances(widths)
        # Tuned and frozen maps start out equal, so the decoders start as the identity.
        self.decoders = nn.ParameterList(torch.eye(width) for width in widths)

    def forward(self, maps: Sequence[Tensor], anchors: Anchors) -> Tensor:
        """`maps` (B, positions, C) are the tuned network's last layers."""
        decoded, penalties = [], []
        for layer, (one, variance) in enumerate(zip(maps, self.variances(), strict=True)):
            mean = self._encoded(layer, one.float())
            latent = mean + variance.sqrt() * torch.randn(mean.shape, device=mean.device)
            decoded.append(latent @ self.decoders[layer].T)
            penalties.append(self._penalty(layer, mean, variance, latent))
        errors = [squares.mean() for squares in anchors.squared_differences(decoded)]
        return torch.stack(errors + penalties).sum()

    def _encoded(self, layer: int, maps: Tensor) -> Tensor:
        return maps

    def _penalty(self, layer: int, mean: Tensor, variance: Tensor, latent: Tensor) -> Tensor:
        return divergence(mean, variance)


def divergence(mean: Tensor, variance: Tensor) -> Tensor:
    """KL from a unit normal, as a mean over elements."""
    return (mean.square().mean() + (variance - 1 - variance.log()).mean()) / 2
