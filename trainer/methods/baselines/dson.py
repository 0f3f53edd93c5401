"""Our definition of DSON, domain-specific optimized normalization (after Seo et al. 2020)."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from featcache.backbones.backbone import Backbone, Features
from featcache.backbones.batch_norm import Folded
from trainer.methods import Batch, Encode, Erm, Needs, Recipe, Sizes, option
from trainer.methods.baselines.domain_norm import DomainNorm, image_moments, scaled, take_over_norms


class Dson(Erm):
    """Our definition: each source has its own blend of batch and instance norm."""

    @dataclass(frozen=True)
    class Config:
        blend_rate: float = option(100.0, "A factor on the blends' learning rate.", minimum=0)

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.source_count = len(sizes.sources)
        self.rate_factors = {"blend_logits": self.config.blend_rate}
        self._batch: Batch | None = None  # the one in training
        self._source = 0  # whose layers any other pass takes

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(
            sources=2,
            batch_size=2,
            every_source=True,
            eager_backbone=True,
            whole_network="it trains norms of its own in every stage",
        )

    def edit_backbone(self, backbone: Backbone) -> None:
        count, name = self.source_count, self.recipe.algorithm
        self.norms = take_over_norms([backbone.network], count, self._normalise, name)
        self.blend_logits = nn.Parameter(torch.zeros(len(self.norms), count))
        vars(backbone)["forward"] = partial(self._features, backbone)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        self._batch = batch
        try:
            return super().forward(encode, batch)
        finally:
            self._batch = None

    def predict_logits(self, encode: Encode, images: Tensor) -> Tensor:
        """The classifier is linear, so these are the mean of each source's logits."""
        return super().predict_logits(encode, images)

    def _features(
        self, backbone: Backbone, images: Tensor, folded: Folded | None = None
    ) -> Features:
        """In evaluation, the mean of a pass for each source. So analyses see what predicts."""
        if self.training:
            return Backbone.forward(backbone, images, folded)
        totals: list[Tensor] = []
        for source in range(self.source_count):
            self._source = source
            embedding, maps = Backbone.forward(backbone, images, folded)
            parts = [part / self.source_count for part in (embedding, *maps)]
            totals = list(map(torch.add, totals, parts)) if totals else parts
        return Features(totals[0], totals[1:])

    def _normalise(self, layer: int, maps: Tensor) -> Tensor:
        norm, own = cast(DomainNorm, self.norms[layer]), image_moments(maps)
        if self._batch is None:
            sources = torch.full((len(maps),), self._source, device=maps.device)
            of_source = norm.running()
        else:
            sources = self._batch.sources
            is_own = sources[:, None] == torch.arange(self.source_count, device=maps.device)
            of_source = norm.measure(own, is_own / is_own.sum(dim=0))
        blend = self.blend_logits[layer].sigmoid().index_select(0, sources)[:, None]
        mean = own.mean.lerp(of_source.mean.index_select(0, sources), blend)
        variance = own.variance.lerp(of_source.variance.index_select(0, sources), blend)
        scale = norm.by_domain(norm.weight).index_select(0, sources) * (variance + norm.eps).rsqrt()
        shift = norm.by_domain(norm.bias).index_select(0, sources) - mean * scale
        return scaled(maps, scale, shift)
