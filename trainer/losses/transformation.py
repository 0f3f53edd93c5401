"""GT, the generative transformation loss of DCCL, which is also MIRO's (Cha et al. 2022)."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_START = 0.1
_FLOOR = 1e-5


class Variances(nn.Module):
    """A trained variance for each channel of each layer."""

    def __init__(self, widths: Iterable[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        start = math.log(math.expm1(_START - _FLOOR))
        self.bias = nn.Parameter(torch.full((sum(self.widths),), start))

    def forward(self) -> Sequence[Tensor]:
        return (F.softplus(self.bias) + _FLOOR).split(self.widths)  # type: ignore[no-any-return]


def gaussian_transformation(
    squared_differences: Sequence[Tensor], variances: Sequence[Tensor]
) -> Tensor:
    """The frozen maps' negative log-likelihood under Gaussians centred on the tuned maps.

    Both arguments hold one (C,) tensor a layer.
    """
    pairs = zip(squared_differences, variances, strict=True)
    return torch.stack([(squares / v + v.log()).mean() for squares, v in pairs]).sum() / 2
