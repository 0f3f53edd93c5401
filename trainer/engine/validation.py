"""Loss and accuracy of a classifier on whole, unaugmented images."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone, Frozen
from featcache.datasets.index import Index
from featcache.device.runtime import Runtime
from featcache.device.transfer import ReadOnDevice, sent_ahead
from featcache.stores.table import Rows
from featcache.views.parameters import plain_views
from featcache.views.renderer import render
from trainer.methods.base import Method, hook


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float
    macro_f1: float
    worst_domain_accuracy: float


@dataclass(frozen=True)
class Evaluator:
    backbone: Backbone
    method: Method
    index: Index
    pixels: ReadOnDevice
    runtime: Runtime
    threads: int

    def mean_over(self, groups: list[Rows]) -> Scores:
        return mean_scores([self.score(rows) for rows in groups])

    @torch.no_grad()
    def score(self, rows: Rows) -> Scores:
        rows = np.sort(rows)  # neighbours share a shard
        frozen = Frozen(self.backbone, self.runtime)
        batches = plain_batches(
            self.pixels, rows, self.backbone.image_size, self.runtime, self.threads
        )
        modes = {module: module.training for module in self.method.modules()}
        self.method.eval()
        predict = hook(self.method, "predict_logits")
        logits = [predict(frozen, images) for images in batches]
        for module, was_training in modes.items():
            module.training = was_training
        return scores_of(torch.cat(logits).cpu(), self.index, rows)


def plain_batches(
    pixels: ReadOnDevice, rows: Rows, image_size: int, runtime: Runtime, threads: int
) -> Iterator[Tensor]:
    size = runtime.inference_batch(image_size)
    pieces = np.split(rows, range(size, len(rows), size))
    with closing(sent_ahead(pixels, pieces, threads, runtime.device)) as ahead:
        for canvases in ahead:
            yield render(canvases, plain_views(*canvases.shape[:2]), image_size)


def scores_of(logits: Tensor, index: Index, rows: Rows) -> Scores:
    labels, domains = index.labels[rows].astype(np.int64), index.domain_ids[rows]
    losses = F.cross_entropy(logits, torch.from_numpy(labels), reduction="none")
    predictions = logits.argmax(dim=1).numpy()
    is_right = predictions == labels
    return Scores(
        float(losses.numpy().mean(dtype=np.float64)),
        float(is_right.mean()),
        macro_f1(labels, predictions),
        min(float(is_right[domains == domain].mean()) for domain in np.unique(domains)),
    )


def mean_scores(scores: list[Scores]) -> Scores:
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
