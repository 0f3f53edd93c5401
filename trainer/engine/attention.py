"""On a CPU in half precision, plain attention takes a third of the fused kernel's backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from featcache.backbones.backbone import Backbone
from featcache.device.runtime import Runtime


def slow_when_fused(backbone: Backbone, runtime: Runtime) -> list[nn.Module]:
    if runtime.is_cuda or runtime.precision != "bf16":
        return []
    layers = backbone.trained_layers().modules()
    return [layer for layer in layers if getattr(layer, "fused_attn", False)]


@contextmanager
def unfused(attentions: list[nn.Module]) -> Iterator[None]:
    """For a step alone, so that validation rounds as the saved model will."""
    for attention in attentions:
        vars(attention)["fused_attn"] = False
    try:
        yield
    finally:
        for attention in attentions:
            vars(attention)["fused_attn"] = True
