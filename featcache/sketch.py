"""A few numbers a channel that stand in for a whole feature map.

For a map with n positions, P is n x (1 + M): a column of 1/n, then M columns of random signs,
each less its own mean and over sqrt(n M). For two maps f and g, and for each channel,

    E |f P - g P|^2 = mean over positions of (f - g)^2.

The first column measures the difference of the means, and the others estimate its variance.
"""

import math

import torch
from torch import Tensor

_LOW_32_BITS = 0xFFFFFFFF


def sketch(maps: Tensor, seeds: Tensor, layer: int, probes: int) -> Tensor:
    """Maps (B, positions, C) to float32 sketches (B, C, 1 + probes); `seeds` is int64 (B,)."""
    with torch.autocast(maps.device.type, enabled=False):
        return (projection(seeds, layer, maps.shape[1], probes) @ maps.float()).mT


def projection(seeds: Tensor, layer: int, positions: int, probes: int) -> Tensor:
    """The transpose of P for each seed: (B, 1 + probes, positions)."""
    pooling = torch.full((len(seeds), 1, positions), 1 / positions, device=seeds.device)
    if not probes:
        return pooling
    drawn = signs(seeds, layer, positions, probes)
    centred = (drawn - drawn.mean(dim=2, keepdim=True)) / math.sqrt(positions * probes)
    return torch.cat([pooling, centred], dim=1)


def signs(seeds: Tensor, layer: int, positions: int, probes: int) -> Tensor:
    """(B, probes, positions) of +1 and -1. The cache format fixes this arithmetic."""
    keys = _mix((seeds + (layer + 1) * 0x9E3779B9) & _LOW_32_BITS)
    words = _mix(keys[:, None] ^ _mix(torch.arange(positions, device=seeds.device)))
    bits = (words[:, None] >> torch.arange(probes, device=seeds.device)[:, None]) & 1
    return 1 - 2 * bits.float()


def _mix(words: Tensor) -> Tensor:
    """A 32-bit hash. Both factors are under 2**31, so no product overflows an int64."""
    words = ((words ^ (words >> 16)) * 0x21F0AAAD) & _LOW_32_BITS
    words = ((words ^ (words >> 15)) * 0x735A2D97) & _LOW_32_BITS
    return words ^ (words >> 15)
