"""The tuned backbone's pass: in half precision, and compiled or checkpointed where that helps."""

import logging
import math

import torch
from torch import Tensor
from torch.utils._triton import has_triton
from torch.utils.checkpoint import checkpoint

from featcache.backbones.backbone import Backbone, Features
from featcache.runtime import Runtime

log = logging.getLogger(__name__)

# One run of the paper's protocol: 5,000 steps of 96 images in two views.
_COMPILE_FROM_PIXELS = 5000 * 192 * 224**2
_CHECKPOINT_FROM_SHARE_OF_MEMORY = 0.6
_CHECKPOINTED_PIECES = 8


class Encoder:
    def __init__(
        self,
        backbone: Backbone,
        runtime: Runtime,
        *,
        compiled: bool = False,
        checkpointed: bool = False,
    ) -> None:
        self.backbone = backbone
        self._runtime = runtime
        self._checkpointed = checkpointed
        self._forward = torch.compile(backbone, dynamic=False) if compiled else backbone

    def __call__(self, images: Tensor) -> Features:
        if not (self._checkpointed and torch.is_grad_enabled()):
            return self._encode(images)
        # With frozen statistics no image affects another, so the backward pass can compute the
        # batch again a piece at a time. That suits any backbone, and changes no gradient.
        pieces = images.split(math.ceil(len(images) / _CHECKPOINTED_PIECES))
        encoded = [checkpoint(self._encode, piece, use_reentrant=False) for piece in pieces]
        embeddings, maps = zip(*encoded, strict=True)
        return Features(torch.cat(embeddings), [torch.cat(tap) for tap in zip(*maps, strict=True)])

    def stop_compiling(self) -> None:
        self._forward = self.backbone

    def _encode(self, images: Tensor) -> Features:
        with self._runtime.autocast():
            features: Features = self._forward(images)
        return features


def compiling_pays(runtime: Runtime, images: int, image_size: int) -> bool:
    """`images` counts every view of every step that the command will take."""
    return runtime.is_cuda and images * image_size**2 >= _COMPILE_FROM_PIXELS and has_triton()


def needs_checkpointing(backbone: Backbone, runtime: Runtime, images_a_step: int) -> bool:
    if not runtime.is_cuda:
        return False
    needed = images_a_step * activation_bytes(backbone, runtime)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(runtime.device)[0]
    if needed <= _CHECKPOINT_FROM_SHARE_OF_MEMORY * free:
        return False
    log.info(
        f"A step's activations take {needed / 1e9:.1f} GB of the {free / 1e9:.1f} GB free, so "
        "gradient checkpointing is on."
    )
    return True


def activation_bytes(backbone: Backbone, runtime: Runtime) -> int:
    """What one more image adds to the tensors that a pass keeps for its gradients."""

    def kept_for(count: int) -> int:
        kept: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> None:
            kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

        side = backbone.image_size
        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: _), runtime.autocast():
            backbone(torch.zeros(count, 3, side, side, device=runtime.device))
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    return kept_for(3) - kept_for(2)
