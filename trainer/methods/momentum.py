"""A momentum encoder, as in MoCo (He et al. 2020)."""

import copy

import torch
from torch import Tensor, nn

from featcache.backbones.backbone import Backbone
from trainer.methods.base import Encode


class MomentumEncoder(nn.Module):
    """A second backbone and head, without gradients. It is never averaged or exported."""

    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = copy.deepcopy((backbone, head))
        self.requires_grad_(False)

    def forward(self, encode: Encode, images: Tensor) -> Tensor:
        with encode.autocast():
            embeddings = self.backbone(images).embedding
        outputs: Tensor = self.head(embeddings)
        return outputs

    @torch.no_grad()
    def follow(self, backbone: Backbone, head: nn.Module, momentum: float) -> None:
        tuned: list[Tensor] = [*backbone.parameters(), *head.parameters()]
        torch._foreach_lerp_(list(self.parameters()), tuned, 1 - momentum)


def joined(queue: Tensor, newest: Tensor) -> Tensor:
    """The queue, with the newest first and without the oldest."""
    return torch.cat([newest, queue])[: len(queue)]
