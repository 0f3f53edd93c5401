"""Loss and accuracy of a classifier on whole, unaugmented images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone, Frozen
from featcache.datasets.index import Index
from featcache.device.runtime import Runtime
from featcache.device.transfer import ReadOnDevice
from featcache.stores.table import Rows
from trainer.models.passes import PlainPasses
from trainer.methods.base import Method, hook


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float
    macro_f1: float
    worst_domain_accuracy: float


@dataclass(frozen=True)
class Scored(Scores):
    """With what the scores were made of, so that calibration takes no pass of its own."""

    logits: Tensor = field(compare=False, repr=False)
    labels: Tensor = field(compare=False, repr=False)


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
    def score(self, rows: Rows) -> Scored:
        rows = np.sort(rows)  # neighbours share a shard
        frozen = Frozen(self.backbone, self.runtime)
        modes = {module: module.training for module in self.method.modules()}
        self.method.eval()
        predict = hook(self.method, "predict_logits")
        (logits,) = self._passes.outputs(
            lambda images: [predict(frozen, images)], self.pixels, rows, self.index.domain_ids[rows]
        )
        for module, was_training in modes.items():
            module.training = was_training
        return scores_of(logits, self.index, rows)


def scores_of(logits: Tensor, index: Index, rows: Rows) -> Scored:
    labels, domains = index.labels[rows].astype(np.int64), index.domain_ids[rows]
    losses = F.cross_entropy(logits, torch.from_numpy(labels), reduction="none")
    predictions = logits.argmax(dim=1).numpy()
    is_right = predictions == labels
    return Scored(
        float(losses.numpy().mean(dtype=np.float64)),
        float(is_right.mean()),
        macro_f1(labels, predictions),
        min(float(is_right[domains == domain].mean()) for domain in np.unique(domains)),
        logits,
        torch.from_numpy(labels),
    )


def mean_scores(scores: Sequence[Scores]) -> Scores:
    return Scores(
        float(np.mean([one.loss for one in scores])),
        float(np.mean([one.accuracy for one in scores])),
        float(np.mean([one.macro_f1 for one in scores])),
        min(one.worst_domain_accuracy for one in scores),
    )


def macro_f1(labels: NDArray[np.integer], predictions: NDArray[np.integer]) -> float:
    """Over the classes among the true labels, as WILDS scores iWildCam."""
    classes = int(max(labels.max(), predictions.max())) + 1
    true, predicted, hits = (
        np.bincount(values, minlength=classes)
        for values in (labels, predictions, labels[labels == predictions])
    )
    return float((2 * hits[true > 0] / (true + predicted)[true > 0]).mean())
