"""MMD between domains (Li et al. 2018), as DomainBed runs it: CORAL with another gap."""

import torch
from torch import Tensor

from trainer.losses.domains import mean_gap
from trainer.methods import Needs, Recipe
from trainer.methods.baselines.coral import Coral

_SCALES = (0.001, 0.01, 0.1, 1, 10, 100, 1000)


class Mmd(Coral):
    """Matches the sources' embeddings under a sum of Gaussian kernels (Li et al. 2018)."""

    compiles_whole = True

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2)

    @staticmethod
    def gap(embeddings: Tensor) -> Tensor:
        rows = embeddings.flatten(0, 1).double()  # the largest scale magnifies rounding
        products = rows @ rows.T
        squares = products.diagonal()
        distances = (squares[:, None] + squares - 2 * products).clamp(min=0).float()
        kernel = torch.stack([-scale * distances for scale in _SCALES]).exp().sum(dim=0)
        return mean_gap(kernel, len(embeddings))
