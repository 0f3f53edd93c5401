"""Random draws from torch's generator, so that a run resumes exactly, and with no wait."""

import torch
from torch import Tensor
from torch.distributions import Beta


def permutation(count: int, device: torch.device) -> Tensor:
    return torch.rand(count, device=device).argsort()


def shuffled(rows: Tensor) -> Tensor:
    return rows.index_select(0, permutation(len(rows), rows.device))


def beta(alpha: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    concentration = torch.full(shape, alpha, device=device)
    return Beta(concentration, concentration, validate_args=False).sample()


def ring(sources: int) -> list[tuple[int, int]]:
    """The sources in a random order, each paired with the next and the last with the first."""
    order = torch.randperm(sources).tolist()
    return list(zip(order, [*order[1:], order[0]], strict=True))


def chosen(names: list[str], probability: float) -> list[str]:
    """Each on its own. The coins are the CPU's, so a layer that is passed over costs nothing."""
    coins = torch.rand(len(names)).tolist()
    return [name for name, coin in zip(names, coins, strict=True) if coin < probability]
