"""Frozen batch norms, folded into the convolutions before them.

With fixed statistics a batch norm is a scale and a shift. Scaling the convolution's weights
gives the same function and gradients, and saves a pass over the activations. The parameters
keep their names and values, so saved weights stay in timm's usual form.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from timm.models import RegNet, ResNet
from torch import Tensor, nn

Folded = list[tuple[Tensor, Tensor]]  # each convolution's scaled weights, and its shift


class FoldedConvolution(nn.Conv2d):
    # In a tuple, so that the norm's parameters are not registered a second time.
    norm: tuple[nn.BatchNorm2d]
    folded: tuple[Tensor, Tensor] | None  # set for a pass that has folded ahead

    def forward(self, input: Tensor) -> Tensor:
        weight, shift = self.folded or fold([self], self.weight.dtype)[0]
        if torch.compiler.is_compiling():  # on a CPU, torch 2.11 cannot lower a sliced bias
            return cast(Tensor, self._conv_forward(input, weight, None)) + shift[:, None, None]
        return cast(Tensor, self._conv_forward(input, weight, shift))


def fold(alike: Sequence[FoldedConvolution], dtype: torch.dtype) -> Folded:
    """Convolutions with filters of one shape fold as one, in a few kernels for all of them."""
    norms = [convolution.norm[0] for convolution in alike]
    gain, bias, mean, variance = (
        torch.cat([getattr(norm, name) for norm in norms])
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain * torch.rsqrt(variance + norms[0].eps)
    shifts = bias - mean * scale
    weights = torch.cat([convolution.weight for convolution in alike]) * scale[:, None, None, None]
    sizes = [convolution.out_channels for convolution in alike]
    return list(zip(weights.to(dtype).split(sizes), shifts.to(dtype).split(sizes), strict=True))


def alike_convolutions(network: nn.Module) -> list[list[FoldedConvolution]]:
    groups = defaultdict(list)
    for module in network.modules():
        if isinstance(module, FoldedConvolution):
            # Folded with a tuned one, a frozen convolution would get a backward pass too.
            (norm,) = module.norm
            is_tuned = tuple(tensor.requires_grad for tensor in (module.weight, *norm.parameters()))
            groups[module.weight.shape[1:], norm.eps, is_tuned].append(module)
    return list(groups.values())


class FoldedNorm(nn.BatchNorm2d):
    """Keeps the parameters, and the activation that some of timm's norms carry."""

    act: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        return cast(Tensor, self.act(input))


class _UnfoldedNorm(FoldedNorm):
    def forward(self, input: Tensor) -> Tensor:
        return cast(Tensor, self.act(nn.BatchNorm2d.forward(self, input)))


@contextmanager
def norms_unfolded(network: nn.Module) -> Iterator[None]:
    """Within this, each folded norm is a layer of its own again, with the same parameters."""
    unfolded = {FoldedConvolution: nn.Conv2d, FoldedNorm: _UnfoldedNorm}
    folded = {module: type(module) for module in network.modules() if type(module) in unfolded}
    for module, kind in folded.items():
        module.__class__ = unfolded[kind]
    try:
        yield
    finally:
        for module, kind in folded.items():
            module.__class__ = kind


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
        vars(convolution).update(norm=(norm,), folded=None)
        norm.act = getattr(norm, "act", nn.Identity())
