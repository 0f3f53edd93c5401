"""Scores a method in training, on whole, unaugmented images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from featcache.backbones.backbone import Backbone, Frozen
from featcache.datasets.index import Index
from featcache.device.runtime import Runtime
from featcache.device.transfer import ReadOnDevice
from featcache.stores.table import Rows
from trainer.methods.base import Method
from trainer.models.passes import PlainPasses
from trainer.models.scores import GroupScores, scores_of


@dataclass(frozen=True)
class Evaluator:
    backbone: Backbone
    method: Method
    index: Index
    pixels: ReadOnDevice
    runtime: Runtime
    threads: int

    @cached_property
    def _passes(self) -> PlainPasses:
        size, in_context = self.backbone.image_size, self.method.predicts_in_context
        return PlainPasses(size, self.runtime, self.threads, in_context=in_context)

    @torch.no_grad()
    def score(self, rows: Rows) -> GroupScores:
        rows = np.sort(rows)  # neighbours share a shard
        frozen = Frozen(self.backbone, self.runtime)
        modes = {module: module.training for module in self.method.modules()}
        self.method.eval()
        (logits,) = self._passes.outputs(
            lambda images: [self.method.predict_logits(frozen, images)],
            self.pixels,
            rows,
            self.index.domain_ids[rows],
        )
        for module, was_training in modes.items():
            module.training = was_training
        return scores_of(logits, self.index, rows)
