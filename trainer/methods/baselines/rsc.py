"""Representation self-challenging (Huang et al. 2020), on the embedding, as DomainBed runs it."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.methods import Batch, Encode, Erm, option


class Rsc(Erm):
    """Hides the features that the classifier leans on most (Huang et al. 2020)."""

    @dataclass(frozen=True)
    class Config:
        feature_drop: float = option(1 / 3, "The share of features hidden.", minimum=0, maximum=1)
        image_drop: float = option(1 / 3, "The share of images affected.", minimum=0, maximum=1)

    search_space: ClassVar = {
        "feature_drop": lambda random: random.uniform(0, 0.5),
        "image_drop": lambda random: random.uniform(0, 0.5),
    }
    search_names: ClassVar = {
        "feature_drop": "rsc_f_drop_factor",
        "image_drop": "rsc_b_drop_factor",
    }
    classifier: nn.Linear

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        embeddings = encode(batch.fresh[0]).embedding
        logits = self.classifier(embeddings * self.kept(embeddings, batch.labels))
        return {"ce": F.cross_entropy(logits, batch.labels)}

    @torch.no_grad()
    def kept(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        slopes = self.classifier.weight.index_select(0, labels)  # of the true class's logit
        features = slopes < _quantile(slopes, 1 - self.config.feature_drop)
        whole, masked = (
            self.classifier(inputs).softmax(dim=1).gather(1, labels[:, None])[:, 0]
            for inputs in (embeddings, embeddings * features)
        )
        damage = whole - masked
        is_spared: Tensor = damage < _quantile(damage, 1 - self.config.image_drop)
        return features | is_spared[:, None]


def _quantile(values: Tensor, share: float) -> Tensor:
    """Along the last axis. `torch.quantile` checks its share on the device."""
    ordered, place = values.sort().values, share * (values.shape[-1] - 1)
    below, above = (ordered[..., rank, None] for rank in (math.floor(place), math.ceil(place)))
    return below.lerp(above, place % 1)
