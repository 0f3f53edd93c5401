"""Which of a transformer's tokens a pass from the cut can do without."""

from typing import NamedTuple

from timm.models.vision_transformer import Block, VisionTransformer

from featcache.backbones.backbone import Backbone


class Patches(NamedTuple):
    first: int  # the class token and any registers come before, and always stay
    total: int

    def kept(self, dropped_share: float) -> int:
        tokens = int((self.first + self.total) * (1 - dropped_share))
        return max(1, tokens - self.first)


def free_patches(backbone: Backbone) -> Patches | None:
    """A plain ViT's tokens carry their own positions. Other networks' blocks need the grid."""
    network, cut = backbone.network, backbone.cut
    if cut is None or not isinstance(network, VisionTransformer):
        return None
    if any(type(network.get_submodule(name)) is not Block for name in cut.blocks):
        return None
    return Patches(network.num_prefix_tokens, cut.token_shape[0] - network.num_prefix_tokens)
