"""Mixup between domains (Yan et al. 2020), as DomainBed runs it."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from trainer.losses.domains import risks
from trainer.methods import Batch, Encode, Erm, Needs, Recipe, option
from trainer.methods.sampling import beta, ring


class Mixup(Erm):
    """Trains on blends of images from two sources (Yan et al. 2020)."""

    @dataclass(frozen=True)
    class Config:
        alpha: float = option(0.2, "A blend's share is drawn from Beta(alpha, alpha).", above=0)

    search_space: ClassVar = {"alpha": lambda random: 10 ** random.uniform(-1, 1)}
    search_names: ClassVar = {"alpha": "mixup_alpha"}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2, whole_network="it blends the pixels of two images")

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        images, labels = batch.by_source(batch.fresh[0]), batch.by_source(batch.labels)
        partners = [partner for _, partner in sorted(ring(len(images)))]
        shares = beta(self.config.alpha, (len(images),), images.device)
        other_images = torch.stack([images[partner] for partner in partners])
        other_labels = torch.cat([labels[partner] for partner in partners])
        blends = other_images.lerp(images, shares.view(-1, 1, 1, 1, 1))
        logits = self.classifier(encode(blends.flatten(0, 1)).embedding)
        own, other = (
            risks(logits, targets, len(images)) for targets in (batch.labels, other_labels)
        )
        return {"ce": other.lerp(own, shares).mean()}
