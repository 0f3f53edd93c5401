"""The tuned backbone's pass: in half precision, and checkpointed where that helps."""

import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from featcache.backbones.backbone import Backbone, Features
from featcache.backbones.batch_norm import Folded
from featcache.backbones.sealed import unsealed
from featcache.device.runtime import Runtime

log = logging.getLogger(__name__)

_CHECKPOINT_FROM_SHARE_OF_MEMORY = 0.6
_CHECKPOINTED_PIECES = 8


class Encoder:
    def __init__(
        self,
        backbone: Backbone,
        runtime: Runtime,
        *,
        checkpointed: bool = False,
        dropout: float = 0.0,
    ) -> None:
        self.backbone = backbone
        self.checkpointed = checkpointed
        self.dropout = dropout
        self.joins_views = False  # in one pass, which is right only if no image affects another
        self.skips_patches = False  # in the last block, until its map is read
        self.forward: Callable[..., Features] = backbone  # or that, compiled
        self.after_pass: Callable[[Tensor, Features], None] | None = None  # sees each view
        self._runtime = runtime

    def __call__(self, images: Tensor) -> Features:
        return self.each([images])[0]

    def each(self, views: Sequence[Tensor]) -> list[Features]:
        folded = self.backbone.folded(self._runtime.dtype)
        # A method may hook the last block for one pass.
        skips = self.skips_patches and (
            torch.compiler.is_compiling() or self.backbone.embeds_class_token
        )
        whole = self._for_class_token if skips else self._whole

        def encode(images: Tensor) -> Features:
            if self.checkpointed and torch.is_grad_enabled():
                return _in_pieces(whole, images, folded)
            return whole(images, folded)

        inputs = [unsealed(view) for view in views]
        if self.joins_views and len(inputs) > 1 and len({view.shape for view in inputs}) == 1:
            encoded = _by_view(encode(torch.cat(inputs)), len(inputs))
        else:
            encoded = [encode(images) for images in inputs]
        if skips:
            encoded = [self.backbone.completed(features, self.autocast) for features in encoded]
        encoded = [self._dropped_out(features) for features in encoded]
        if self.after_pass:
            for images, features in zip(views, encoded, strict=True):
                self.after_pass(images, features)
        return encoded

    def autocast(self) -> torch.autocast:
        return self._runtime.autocast()

    def _dropped_out(self, features: Features) -> Features:
        if not self.dropout:
            return features
        return Features(F.dropout(features.embedding, self.dropout), features.maps)

    def _whole(self, images: Tensor, folded: Folded) -> Features:
        with self.autocast():
            return self.forward(images, folded)

    def _for_class_token(self, tokens: Tensor, folded: Folded) -> Features:
        with self.autocast():
            return self.forward(tokens, folded, class_token=True)


def _in_pieces(
    encode: Callable[[Tensor, Folded], Features], images: Tensor, folded: Folded
) -> Features:
    # With frozen statistics no image affects another, so the backward pass can compute the
    # batch again a piece at a time. That suits any backbone, and changes no gradient.
    pieces = images.split(math.ceil(len(images) / _CHECKPOINTED_PIECES))
    encoded = [checkpoint(encode, piece, folded, use_reentrant=False) for piece in pieces]
    embeddings, maps = zip(*encoded, strict=True)
    return Features(torch.cat(embeddings), [torch.cat(layer) for layer in zip(*maps, strict=True)])


def _by_view(joined: Features, views: int) -> list[Features]:
    maps = [layer.chunk(views) for layer in joined.maps]
    return [
        Features(embedding, [layer[view] for layer in maps])
        for view, embedding in enumerate(joined.embedding.chunk(views))
    ]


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

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: _), runtime.autocast():
            backbone(backbone.blank_input(count))
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    return kept_for(3) - kept_for(2)
