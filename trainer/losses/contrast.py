"""Supervised contrast (Khosla et al. 2020), which both CDC and PMA are."""

import torch
from torch import Tensor
from torch.nn import functional as F


def supervised_contrast(a: Tensor, b: Tensor, related: Tensor, temperature: float) -> Tensor:
    """Draw related rows together, against all the others.

    `a` and `b` (B, D) are two embeddings of the same B samples, and `related` (B, B) says which
    samples are each other's positives. A row with no positive is left out of the mean.
    """
    rows = F.normalize(torch.cat([a, b]), dim=1)
    itself = torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    logits = rows @ rows.T / temperature
    log_odds = logits - logits.masked_fill(itself, -torch.inf).logsumexp(dim=1, keepdim=True)

    positives = related.repeat(2, 2) & ~itself
    counts = positives.sum(dim=1)
    by_row = -(log_odds * positives).sum(dim=1) / counts.clamp(min=1)
    return by_row.sum() / (counts > 0).sum().clamp(min=1)


def same(values: Tensor) -> Tensor:
    """(B,) to (B, B): which pairs are equal."""
    return values[:, None] == values
