"""DCCL as its paper prints it (equations 4 to 6): CE + lambda InfoNCE + beta generative loss."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from featcache.settings import setting as option
from trainer.losses.generative import GenerativeLoss
from trainer.losses.info_nce import info_nce, random_classmates
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes
from trainer.methods.dccl import SKETCH_REUSE_LIMIT
from trainer.methods.heads import projection_head
from trainer.recipe import Recipe

STAGES = 4


class DcclPaper(Method):
    """DCCL with the objective as its paper prints it."""

    @dataclass(frozen=True)
    class Config:
        paper_lambda: float = option(1.0, "The contrastive weight.", above=0)
        paper_beta: float = option(0.05, "The generative weight.", above=0)
        temperature: float = option(0.1, "The contrast's temperature.", above=0)

    compiles_whole = True
    augment = "aggressive"

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.head = projection_head(sizes.backbone.width, layers=2)
        self.generative = GenerativeLoss(list(sizes.backbone.taps.values())[-STAGES:])
        self.weights = {"contrast": self.config.paper_lambda, "gen": self.config.paper_beta}
        self.rate_factors = {"classifier": 10, "generative.variances": 10, "head": 0.1}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(anchors=True, reuse_limit=SKETCH_REUSE_LIMIT)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        assert batch.anchored is not None
        anchors = batch.anchored.anchors
        fresh, anchored = encode.each([batch.fresh[0], batch.anchored.images])

        embeddings = torch.cat([anchored.embedding, fresh.embedding, anchors.embedding])
        queries, other_views, frozen = self.head(embeddings).chunk(3)
        takes_classmate = torch.rand(len(queries), 1, device=queries.device) < 0.5
        classmates = other_views.index_select(0, random_classmates(batch.labels))
        positives = torch.where(takes_classmate, classmates, frozen)
        return {
            "ce": F.cross_entropy(self.classifier(fresh.embedding), batch.labels),
            "contrast": info_nce(queries, positives, self.config.temperature),
            "gen": self.generative(anchored.maps[-STAGES:], anchors),
        }
