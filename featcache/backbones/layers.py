"""Which layers of a network the anchors are taken from."""

import math

from timm.models import RegNet, ResNet, VisionTransformer
from torch import nn

# The families, by timm's module, of which it names every block as a stage, and the first layer of
# each. Where the patch embedding gives more than a tensor, the first block stands for it.
FIRST_LAYERS = {
    **dict.fromkeys(("beit", "cait", "convit", "eva"), "patch_embed"),
    **dict.fromkeys(("vision_transformer_relpos", "vision_transformer_sam"), "patch_embed"),
    **dict.fromkeys(("convmixer", "mlp_mixer"), "stem"),
    **dict.fromkeys(("deepseek_vit", "gemma4_vit", "naflexvit", "qwen3_vit", "xcit"), "blocks.0"),
}


def layer_names(network: nn.Module, is_corrected: bool) -> tuple[str, ...]:
    """None at all, where timm names no stages."""
    if isinstance(network, ResNet):
        # timm's own first stage is before the pooling; the method's is after it.
        return ("maxpool", "layer1", "layer2", "layer3", "layer4")
    if isinstance(network, RegNet):
        return ("stem", "s1", "s2", "s3", "s4")
    if isinstance(network, VisionTransformer):
        return _quarters("patch_embed", len(network.blocks))

    stages = tuple(stage["module"] for stage in getattr(network, "feature_info", ()))
    modules = dict(network.named_modules())
    if not all(stage in modules for stage in stages):
        return ()
    first = FIRST_LAYERS.get(type(network).__module__.rpartition(".")[2])
    # GT sums over the layers, so it would weigh more with one for every block.
    return _quarters(first, len(stages)) if is_corrected and first and stages else stages


def _quarters(first: str, depth: int) -> tuple[str, ...]:
    ends = (math.ceil(depth * quarter / 4) - 1 for quarter in (1, 2, 3, 4))
    return tuple(dict.fromkeys([first, *(f"blocks.{end}" for end in ends)]))


def patch_size(network: nn.Module) -> int:
    """The side of the patches that a network's first convolution tiles its input with, or 1."""
    first = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    is_padded = any(getattr(module, "dynamic_img_pad", False) for module in network.modules())
    if first is None or is_padded or first.kernel_size != first.stride or first.padding != (0, 0):
        return 1
    return first.stride[0]
