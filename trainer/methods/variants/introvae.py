"""Our definition of the appendix's IntroVAE (after Huang et al. 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.losses.generative import GenerativeLoss, divergence
from trainer.methods.variants.generative import GenerativeDccl

_MARGIN = 2
_ADVERSITY = 0.25


class IntrospectiveLoss(GenerativeLoss):
    """One update serves both players: the hinge trains the encoder, and its mirror the decoder."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__(widths)
        self.encoders = nn.ParameterList(torch.eye(width) for width in widths)

    def _encoded(self, layer: int, maps: Tensor) -> Tensor:
        encoded: Tensor = maps @ self.encoders[layer].T
        return encoded

    def _penalty(self, layer: int, mean: Tensor, variance: Tensor, latent: Tensor) -> Tensor:
        encoder, decoder = self.encoders[layer], self.decoders[layer]
        penalty = divergence(mean, variance)
        for code in (latent.detach(), torch.randn(latent.shape, device=latent.device)):
            fake = code @ decoder.T
            judged = divergence(fake.detach() @ encoder.T, variance)
            fooling = divergence(fake @ encoder.detach().T, variance.detach())
            penalty = penalty + _ADVERSITY * ((_MARGIN - judged).relu() + fooling)
        return penalty


class IntroVae(GenerativeDccl):
    """Our definition: DCCL with a VAE for GT, whose encoder judges the decoder's outputs."""

    vae = IntrospectiveLoss
