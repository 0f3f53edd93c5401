"""Fish (Shi et al. 2022)."""

from dataclasses import dataclass

import torch
from torch.nn import functional as F

from trainer import Method, Needs, option


class Fish(Method):
    """Takes a step on each source domain in turn, then goes part of the way back."""

    @dataclass(frozen=True)
    class Config:
        meta_lr: float = option(0.5, "The share of the way that is kept.", above=0, maximum=1)

    selection = "best-validation"

    @classmethod
    def needs(cls, recipe):
        return Needs(sources=2)

    def train_step(self, encode, batch, optimizers):
        parameters = [*encode.backbone.parameters(), *self.parameters()]
        start = [parameter.detach().clone() for parameter in parameters]
        losses = []
        for images, labels in zip(
            *map(batch.by_source, (batch.fresh[0], batch.labels)), strict=True
        ):
            losses.append(F.cross_entropy(self.classifier(encode(images).embedding), labels))
            optimizers.descend(losses[-1])
        with torch.no_grad():
            for parameter, before in zip(parameters, start, strict=True):
                parameter.lerp_(before, 1 - self.config.meta_lr)
        return {"ce": torch.stack(losses).mean()}
