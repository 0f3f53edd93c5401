"""The losses of PCL (Yao et al., CVPR 2022), by its formulas. Rows are of unit length."""

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.losses.contrast import same

SCALE = 12


def proxy_contrast(samples: Tensor, proxies: Tensor, labels: Tensor) -> Tensor:
    """Each sample (B, D) to its class's proxy (classes, D).

    The negatives are the other proxies, and the other classes' samples that point its way.
    """
    similarities = samples @ samples.T
    negatives = similarities.masked_fill(same(labels) | (similarities <= 0), -torch.inf)
    return F.cross_entropy(SCALE * torch.cat([samples @ proxies.T, negatives], dim=1), labels)


def positive_alignment(samples: Tensor, labels: Tensor) -> Tensor:
    """A soft maximum of the distances within classes, with each pair counted once."""
    pairs = same(labels).triu(diagonal=1)
    return ((-SCALE * samples @ samples.T).exp() * pairs).sum().log1p() / SCALE
