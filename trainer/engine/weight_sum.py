"""A model's parameters as one vector on their device, so that an average is one addition."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class WeightSum:
    """A running sum of the parameters."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]
        self.total = self._parameters[0].new_zeros(sum(map(torch.numel, self._parameters)))
        self.count = 0
        self._pieces = self._laid_out(self.total)

    def add(self) -> None:
        torch._foreach_add_(self._pieces, self._parameters)
        self.count += 1

    def take_mean(self) -> Tensor:
        mean = self.total / self.count
        self.total.zero_()
        self.count = 0
        return mean

    def set_parameters(self, vector: Tensor) -> None:
        torch._foreach_copy_(self._parameters, self._laid_out(vector))

    def _laid_out(self, vector: Tensor) -> list[Tensor]:
        # With the parameters' own strides: a GPU adds lists in one kernel only when they agree.
        pieces = vector.split([parameter.numel() for parameter in self._parameters])
        return [
            piece.as_strided(parameter.shape, parameter.stride())
            for piece, parameter in zip(pieces, self._parameters, strict=True)
        ]
