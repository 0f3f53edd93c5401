"""Frozen batch norms, folded into the convolutions before them.

With fixed statistics a batch norm is a scale and a shift. Scaling the convolution's weights on
each pass gives the same function and gradients, and saves a pass over the activations. The
parameters keep their names and values, so saved weights stay in timm's usual form.
"""

import itertools
from typing import cast

import torch
from timm.models import RegNet, ResNet
from torch import Tensor, nn


class FoldedConvolution(nn.Conv2d):
    # In a tuple, so that the norm's parameters are not registered a second time.
    norm: tuple[nn.BatchNorm2d]

    def forward(self, input: Tensor) -> Tensor:
        (norm,) = self.norm
        mean, variance = cast(Tensor, norm.running_mean), cast(Tensor, norm.running_var)
        scale = norm.weight * torch.rsqrt(variance + norm.eps)
        shift = norm.bias - mean * scale
        weight = self.weight * scale[:, None, None, None]
        return cast(Tensor, self._conv_forward(input, weight, shift))


class FoldedNorm(nn.BatchNorm2d):
    """Keeps the parameters, and the activation that some of timm's norms carry."""

    act: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        return cast(Tensor, self.act(input))


def fold_batch_norms(network: nn.Module) -> None:
    """Fold in place, in the families where a norm that follows a convolution is its only reader."""
    if not isinstance(network, ResNet | RegNet):
        return
    for parent in list(network.modules()):
        for convolution, norm in itertools.pairwise(parent.children()):
            if type(convolution) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                _fold(convolution, norm)


def _fold(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    if convolution.bias is None:
        convolution.__class__, norm.__class__ = FoldedConvolution, FoldedNorm
        cast(FoldedConvolution, convolution).norm = (norm,)
        norm.act = getattr(norm, "act", nn.Identity())
