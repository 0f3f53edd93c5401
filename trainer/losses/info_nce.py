"""The contrastive loss as the DCCL paper prints it (equation 4)."""

import torch
from torch import Tensor
from torch.nn import functional as F


def info_nce(queries: Tensor, positives: Tensor, temperature: float) -> Tensor:
    """Each query (B, D) against its one positive (B, D), with the other queries as negatives."""
    queries, positives = F.normalize(queries, dim=1), F.normalize(positives, dim=1)
    logits = (queries @ queries.T).diagonal_scatter((queries * positives).sum(dim=1))
    return F.cross_entropy(logits / temperature, torch.arange(len(logits), device=logits.device))


def random_classmates(labels: Tensor) -> Tensor:
    """For each sample, the number of one of its class, itself included, all equally likely."""
    lots = torch.rand(len(labels), len(labels), device=labels.device)
    return lots.masked_fill(labels[:, None] != labels, -1).argmax(dim=1)
