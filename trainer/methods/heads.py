"""The projection heads that contrastive losses look through."""

from torch import nn


def head_width(width: int) -> int:
    return max(1, width // 4)


def projection_head(width: int, layers: int) -> nn.Module:
    narrow = head_width(width)
    if layers == 1:
        return nn.Linear(width, narrow)
    return nn.Sequential(
        nn.Linear(width, narrow), nn.BatchNorm1d(narrow), nn.ReLU(), nn.Linear(narrow, narrow)
    )
