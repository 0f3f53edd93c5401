"""Our definition of the appendix's MoCo (after He et al. 2020): a sibling of `self-contrast`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone
from trainer.methods import Batch, Encode, Optimizers, Recipe, SelfContrast, Sizes, option
from trainer.methods.heads import head_width
from trainer.methods.momentum import MomentumEncoder, joined


class Moco(SelfContrast):
    """Our definition: picks an image's other view, as a momentum encoder saw it, from a queue."""

    @dataclass(frozen=True)
    class Config(SelfContrast.Config):
        momentum: float = option(0.999, "Of the momentum encoder.", minimum=0, maximum=1)
        queue: int = option(4096, "The keys that are kept.", minimum=1, maximum=2**20)

    keys: Tensor

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        width = head_width(sizes.backbone.width)
        self.register_buffer("keys", torch.zeros(self.config.queue, width))
        self.weights = {"contrast": self.config.w_cdc}

    def edit_backbone(self, backbone: Backbone) -> None:
        self.slow = MomentumEncoder(backbone, self.head)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        embeddings = encode(batch.fresh[0]).embedding
        queries = F.normalize(self.head(embeddings))
        keys = F.normalize(self.slow(encode, batch.fresh[1]))
        queued = self.keys[: batch.step * len(keys)]  # the slots that have been filled
        logits = torch.cat([(queries * keys).sum(dim=1, keepdim=True), queries @ queued.T], dim=1)
        self.keys = joined(self.keys, keys)
        return {
            "ce": F.cross_entropy(self.classifier(embeddings), batch.labels),
            "contrast": -(logits / self.config.temperature).log_softmax(dim=1)[:, 0].mean(),
        }

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        terms = super().train_step(encode, batch, optimizers)
        self.slow.follow(encode.backbone, self.head, self.config.momentum)
        return terms
