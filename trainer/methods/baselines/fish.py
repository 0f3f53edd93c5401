"""Fish (Shi et al. 2022), as DomainBed runs it."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.methods import Batch, Encode, Erm, Needs, Optimizers, Recipe, option


class Fish(Erm):
    """Takes a step on each source in turn, then goes part of the way back (Shi et al. 2022)."""

    @dataclass(frozen=True)
    class Config:
        meta_lr: float = option(0.5, "The share of the way that is kept.", above=0, maximum=1)

    search_space: ClassVar = {"meta_lr": lambda random: random.choice([0.05, 0.1, 0.5])}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2)

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        weights = [
            weight.detach() for weight in (*encode.backbone.parameters(), *self.parameters())
        ]
        start, losses = [weight.clone() for weight in weights], []
        sources = zip(batch.by_source(batch.fresh[0]), batch.by_source(batch.labels), strict=True)
        for images, labels in sources:
            losses.append(F.cross_entropy(self.classifier(encode(images).embedding), labels))
            optimizers.descend(losses[-1])
        torch._foreach_lerp_(weights, start, 1 - self.config.meta_lr)
        return {"ce": torch.stack(losses).mean()}
