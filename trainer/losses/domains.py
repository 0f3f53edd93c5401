"""What several baselines measure of each source domain, or of each pair."""

from torch import Tensor
from torch.nn import functional as F


def risks(logits: Tensor, labels: Tensor, sources: int) -> Tensor:
    """(sources,): the mean cross-entropy of each."""
    return F.cross_entropy(logits, labels, reduction="none").view(sources, -1).mean(dim=1)


def mean_gap(kernel: Tensor, sources: int) -> Tensor:
    """The mean over pairs of sources of `k(a, a) + k(b, b) - 2 k(a, b)`.

    `kernel` (B, B) is of single rows, and `k` is its mean over the rows of two sources.
    """
    blocks = kernel.unflatten(1, (sources, -1)).unflatten(0, (sources, -1)).mean(dim=(1, 3))
    own = blocks.diagonal()
    gaps: Tensor = own[:, None] + own - 2 * blocks
    return gaps.sum() / (sources * (sources - 1))
