"""The projection heads that contrastive losses look through."""

from torch import nn


def projection_head(width: int, layers: int) -> nn.Module:
    narrow = max(1, width // 4)
    if layers == 1:
        return nn.Linear(width, narrow)
    return nn.Sequential(
        nn.Linear(width, narrow), nn.BatchNorm1d(narrow), nn.ReLU(), nn.Linear(narrow, narrow)
    )
