"""Marginal transfer learning (Blanchard et al. 2021)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from trainer.losses.domains import risks
from trainer.methods import Batch, Encode, Erm, Needs, Recipe, Sizes, option


class Mtl(Erm):
    """Classifies an embedding beside the mean one of its domain (Blanchard et al. 2021)."""

    @dataclass(frozen=True)
    class Config:
        ema: float = option(0.99, "The newest batch's share of a mean.", minimum=0, maximum=1)
        noise: bool = option(False, "Noise in place of the mean, as in DomainBed's program.")

    predicts_in_context = True
    search_space: ClassVar = {"ema": lambda random: random.choice([0.5, 0.9, 0.99, 1])}
    search_names: ClassVar = {"ema": "mtl_ema"}
    means: Tensor

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        # With the classifier, this is one linear layer on the two side by side.
        self.of_domain = nn.Linear(sizes.backbone.width, sizes.classes, bias=False)
        self.register_buffer("means", torch.zeros(len(sizes.sources), sizes.backbone.width))

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2, every_source=True)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        embeddings = encode(batch.fresh[0]).embedding
        means = self.means.lerp(batch.by_source(embeddings).mean(dim=1), self.config.ema)
        self.means = means.detach()
        domains = means.index_select(0, batch.sources)
        if self.config.noise:
            domains = torch.randn_like(domains)
        logits = self.classifier(embeddings) + self.of_domain(domains)
        return {"ce": risks(logits, batch.labels, batch.source_count).sum()}

    def predict_logits(self, encode: Encode, images: Tensor) -> Tensor:
        embeddings = encode(images).embedding
        domain = embeddings.mean(dim=0)
        if self.config.noise:  # seeded, so that a model has one accuracy
            generator = torch.Generator().manual_seed(self.recipe.seed)
            domain = torch.randn(embeddings.shape, generator=generator).to(images.device)
        logits: Tensor = self.classifier(embeddings) + self.of_domain(domain)
        return logits
