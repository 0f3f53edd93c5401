"""Batch norms with a scale, a shift and statistics for each domain, for DSON and COMEN.

They belong to the method, so that the backbone's tensors stay timm's.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from featcache.errors import SettingsError

_MOMENTUM = 0.1

Normalise = Callable[[int, Tensor], Tensor]  # of a layer's number, and its maps in float32


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor  # biased


class DomainNorm(nn.BatchNorm2d):
    """The domains' channels side by side. Selection carries the statistics of any batch norm."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, pretrained: nn.BatchNorm2d, domains: int) -> None:
        super().__init__(domains * pretrained.num_features, pretrained.eps)
        self.domains = domains
        for name, tensor in pretrained.state_dict().items():
            if name in ("weight", "bias", "running_mean", "running_var"):
                getattr(self, name).detach().copy_(tensor.repeat(domains))

    def by_domain(self, values: Tensor) -> Tensor:
        return values.view(self.domains, -1)

    def running(self) -> Moments:
        return Moments(self.by_domain(self.running_mean), self.by_domain(self.running_var))

    def measure(self, images: Moments, weights: Tensor) -> Moments:
        """Each domain's (domains, C) in this batch, which the running ones then follow.

        `weights` (B, domains) sums to 1 over the images.
        """
        # Sums of products, since autocast would run a matrix product in half precision.
        weights, means = weights[..., None], images.mean[:, None]
        mean = (weights * means).sum(dim=0)
        variance = (weights * (images.variance[:, None] + (means - mean).square())).sum(dim=0)
        self.running_mean.lerp_(mean.detach().flatten(), _MOMENTUM)
        self.running_var.lerp_(variance.detach().flatten(), _MOMENTUM)
        return Moments(mean, variance)


def image_moments(maps: Tensor) -> Moments:
    """(B, C): of each image, over its own positions."""
    mean = maps.mean(dim=(2, 3), keepdim=True)
    return Moments(mean.flatten(1), (maps - mean).square().mean(dim=(2, 3)))


def scaled(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """By a (B, C) scale and shift."""
    return torch.addcmul(shift[..., None, None], maps, scale[..., None, None])


def take_over_norms(
    modules: Iterable[nn.Module], domains: int, normalise: Normalise, algorithm: str
) -> nn.ModuleList:
    """A `DomainNorm` for each batch norm in `modules`, which from now on calls `normalise`."""
    norms = [
        layer
        for module in modules
        for layer in module.modules()
        if isinstance(layer, nn.BatchNorm2d)
    ]
    if not norms:
        raise SettingsError(
            f"{algorithm} needs a backbone with batch norm, such as a ResNet. Name one with "
            "--backbone."
        )
    for number, norm in enumerate(norms):
        activation = getattr(norm, "act", nn.Identity())  # some of timm's norms carry theirs
        vars(norm)["forward"] = partial(_forward, partial(normalise, number), activation)
    return nn.ModuleList(DomainNorm(norm, domains) for norm in norms)


def _forward(normalise: Callable[[Tensor], Tensor], activation: nn.Module, maps: Tensor) -> Tensor:
    activated: Tensor = activation(normalise(maps.float()).to(maps.dtype))
    return activated
