"""SWAD with the contrast of MoCo (He et al. 2020). The DCCL paper names this variant only."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from trainer import Method, Needs, option, projection_head


class Moco(Method):
    """Picks each image's other view, as a slow copy of the network saw it, from a queue."""

    @dataclass(frozen=True)
    class Config:
        w_cdc: float = 1.0
        temperature: float = 0.1
        momentum: float = option(0.999, "Of the copy.", minimum=0, maximum=1)
        queue: int = option(4096, "The keys that are kept.", minimum=1)

    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        self.head = projection_head(sizes.backbone.width, layers=1)
        self.register_buffer("keys", torch.zeros(self.config.queue, self.head.out_features))
        self.weights = {"contrast": self.config.w_cdc}

    @classmethod
    def needs(cls, recipe):
        return Needs(fresh_views=2)

    def edit_backbone(self, backbone):
        self.slow = copy.deepcopy(nn.ModuleList([backbone, self.head])).requires_grad_(False)

    def forward(self, encode, batch):
        embeddings = encode(batch.fresh[0]).embedding
        queries = F.normalize(self.head(embeddings))
        with encode.autocast():
            slow_embeddings = self.slow[0](batch.fresh[1]).embedding
        keys = F.normalize(self.slow[1](slow_embeddings))
        queued = self.keys[: batch.step * len(keys)]
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queued.T], dim=1)
        self.keys = torch.cat([keys, self.keys])[: self.config.queue]
        return {
            "ce": F.cross_entropy(self.classifier(embeddings), batch.labels),
            "contrast": -(logits / self.config.temperature).log_softmax(1)[:, 0].mean(),
        }

    def train_step(self, encode, batch, optimizers):
        terms = super().train_step(encode, batch, optimizers)
        tuned = [*encode.backbone.parameters(), *self.head.parameters()]
        for slow, parameter in zip(self.slow.parameters(), tuned, strict=True):
            slow.lerp_(parameter.detach(), 1 - self.config.momentum)
        return terms
