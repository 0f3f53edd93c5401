"""Which layers of a network the anchors are taken from."""

import math

from timm.models import RegNet, ResNet, VisionTransformer
from torch import nn


def layer_names(network: nn.Module) -> tuple[str, ...]:
    """None at all, where timm names no stages."""
    if isinstance(network, ResNet):
        # timm's own first stage is before the pooling; the method's is after it.
        return ("maxpool", "layer1", "layer2", "layer3", "layer4")
    if isinstance(network, RegNet):
        return ("stem", "s1", "s2", "s3", "s4")
    if isinstance(network, VisionTransformer):
        depth = len(network.blocks)
        ends = sorted({math.ceil(depth * quarter / 4) - 1 for quarter in (1, 2, 3, 4)})
        return ("patch_embed", *(f"blocks.{end}" for end in ends))

    stages = tuple(stage["module"] for stage in getattr(network, "feature_info", ()))
    modules = dict(network.named_modules())
    return stages if all(stage in modules for stage in stages) else ()


def patch_size(network: nn.Module) -> int:
    """The side of the patches that a network's first convolution tiles its input with, or 1."""
    first = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    is_padded = any(getattr(module, "dynamic_img_pad", False) for module in network.modules())
    if first is None or is_padded or first.kernel_size != first.stride or first.padding != (0, 0):
        return 1
    return first.stride[0]
