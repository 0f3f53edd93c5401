"""Our definition of the appendix's HFVAE (after Esmaeili et al. 2019)."""

import math

import torch
from torch import Tensor

from trainer.losses.generative import GenerativeLoss
from trainer.methods.variants.generative import GenerativeDccl

_RUNS = 4  # of channels
_BETWEEN, _WITHIN = 5, 3


class FactorizedLoss(GenerativeLoss):
    def _penalty(self, layer: int, mean: Tensor, variance: Tensor, latent: Tensor) -> Tensor:
        rows = torch.arange(len(mean), device=mean.device)
        positions = torch.randint_like(rows, mean.shape[1])
        information, between, within, marginal = divergence_parts(
            mean[rows, positions], variance, latent[rows, positions]
        )
        total: Tensor = information + _BETWEEN * between + _WITHIN * within + marginal
        return total / len(variance)


class Hfvae(GenerativeDccl):
    """Our definition: DCCL with a VAE for GT, whose KL term is split in four and weighted."""

    vae = FactorizedLoss


def divergence_parts(mean: Tensor, variance: Tensor, latent: Tensor) -> Tensor:
    """Of (B, C) rows: four estimates, which add up to that of the KL divergence."""
    # Latent i under image j's posterior, by channel. The densities' constant cancels.
    densities = -((latent[:, None] - mean).square() / variance + variance.log()) / 2

    def under_batch(logs: Tensor) -> Tensor:
        return (logs.logsumexp(dim=1) - math.log(len(mean))).sum()

    runs = torch.stack([run.sum(dim=2) for run in densities.tensor_split(_RUNS, dim=2)], dim=2)
    # Each differs from the next by one part.
    levels = [
        densities.diagonal().sum(),
        under_batch(runs.sum(dim=2)),
        under_batch(runs),
        under_batch(densities),
        -latent.square().sum() / 2,
    ]
    return -torch.stack(levels).diff() / len(mean)
