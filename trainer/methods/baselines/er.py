"""Entropy regularization (Zhao et al. 2020), with its two updates made as one."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from trainer.losses.contrast import same
from trainer.methods import Batch, Encode, Erm, Needs, Recipe, Sizes, option


class EntropyRegularization(Erm):
    """Adversarial heads for the domain, and for each source's classes (Zhao et al. 2020)."""

    @dataclass(frozen=True)
    class Config:
        domain_factor: float = option(0.1, "On the discriminator's gradient.", minimum=0)
        entropy_factor: float = option(0.001, "On the adversarial class heads'.", minimum=0)
        transfer_factor: float = option(0.05, "On that of other sources' heads.", minimum=0)

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        width = sizes.backbone.width
        self.discriminator = _head(width, len(sizes.sources))
        self.experts = nn.ModuleList(_head(width, sizes.classes) for _ in sizes.sources)
        self.adversaries = nn.ModuleList(_head(width, sizes.classes) for _ in sizes.sources)
        self.rate_factors = {"experts": 0.1, "adversaries": 0.1}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2, every_source=True)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        config, embeddings = self.config, encode(batch.fresh[0]).embedding
        rows, labels = batch.by_source(embeddings), batch.by_source(batch.labels)
        by_source = []
        for source, (expert, adversary) in enumerate(
            zip(self.experts, self.adversaries, strict=True)
        ):
            own, own_labels = rows[source], labels[source]
            others, other_labels = (_without(values, source) for values in (rows, labels))
            frozen = {name: weight.detach() for name, weight in expert.named_parameters()}
            transferred = functional_call(expert, frozen, _scaled(others, config.transfer_factor))
            losses = [
                balanced_ce(expert(own.detach()), own_labels),
                balanced_ce(adversary(_scaled(own, -config.entropy_factor)), own_labels),
                balanced_ce(transferred, other_labels),
            ]
            by_source.append(torch.stack(losses))
        experts, entropy, transfer = torch.stack(by_source).mean(dim=0)
        domains = self.discriminator(_scaled(embeddings, -config.domain_factor))
        return {
            "ce": F.cross_entropy(self.classifier(embeddings), batch.labels),
            "domain": F.cross_entropy(domains, batch.sources),
            "experts": experts,
            "entropy": entropy,
            "transfer": transfer,
        }


def balanced_ce(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean, over the classes that are present, of each one's mean cross-entropy."""
    shares = 1 / same(labels).sum(dim=1)
    loss: Tensor = (shares * F.cross_entropy(logits, labels, reduction="none")).sum()
    return loss / shares.sum()


def _scaled(values: Tensor, factor: float) -> Tensor:
    """The same values, with their gradient multiplied."""
    return values.detach() + factor * (values - values.detach())


def _without(by_source: Tensor, source: int) -> Tensor:
    return torch.cat([by_source[:source], by_source[source + 1 :]]).flatten(0, 1)


def _head(width: int, outputs: int) -> nn.Module:
    first, second, last = nn.Linear(width, 1024), nn.Linear(1024, 256), nn.Linear(256, outputs)
    for layer in (first, second, last):
        nn.init.xavier_uniform_(layer.weight, gain=0.1)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Dropout(0.5), last)
