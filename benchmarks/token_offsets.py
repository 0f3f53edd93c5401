"""A method for `--tune-last` that adds a random offset to each channel of the tokens, after FroFA.

dccl train --use-cache --algorithm benchmarks/token_offsets.py
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from featcache.backbones.sealed import sealed, unsealed
from trainer import Method


class TokenOffsets(Method):
    @dataclass(frozen=True)
    class Config:
        strength: float = 0.5  # the largest offset, in the channel's deviations over positions

    def forward(self, encode, batch) -> dict[str, Tensor]:
        tokens = unsealed(batch.fresh[0])
        deviations = tokens.std(dim=1, keepdim=True)
        offsets = torch.empty_like(deviations).uniform_(-1, 1) * self.config.strength * deviations
        logits = self.classifier(encode(sealed(tokens + offsets)).embedding)
        return {"ce": F.cross_entropy(logits, batch.labels)}
