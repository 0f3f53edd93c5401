"""Loss and accuracy of a classifier on whole, unaugmented images."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone
from featcache.datasets.index import Index
from featcache.runtime import Runtime, upload
from featcache.stores.table import Rows
from featcache.transfer import ReadOnDevice, sent_ahead
from featcache.views.parameters import plain_views
from featcache.views.rendering import render


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float
    macro_f1: float
    worst_domain_accuracy: float


@dataclass(frozen=True)
class Evaluator:
    backbone: Backbone
    classifier: nn.Module
    index: Index
    pixels: ReadOnDevice
    runtime: Runtime
    threads: int

    def mean_over(self, groups: list[Rows]) -> Scores:
        scores = [self.score(rows) for rows in groups]
        return Scores(
            float(np.mean([one.loss for one in scores])),
            float(np.mean([one.accuracy for one in scores])),
            float(np.mean([one.macro_f1 for one in scores])),
            min(one.worst_domain_accuracy for one in scores),
        )

    def score(self, rows: Rows) -> Scores:
        rows = np.sort(rows)  # neighbours share a shard
        losses, predictions = self._predict(rows)
        labels, domains = self.index.labels[rows], self.index.domain_ids[rows]
        is_right = predictions == labels
        return Scores(
            float(losses.mean(dtype=np.float64)),
            float(is_right.mean()),
            macro_f1(labels, predictions),
            min(float(is_right[domains == domain].mean()) for domain in np.unique(domains)),
        )

    @torch.no_grad()
    def _predict(self, rows: Rows) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        device, image_size = self.runtime.device, self.backbone.image_size
        size = self.runtime.inference_batch(image_size)
        pieces = np.split(rows, range(size, len(rows), size))
        ahead = sent_ahead(self.pixels, pieces, self.threads, device)
        losses, predictions = [], []
        was_training = self.classifier.training
        self.classifier.eval()
        for piece, canvases in zip(pieces, ahead, strict=True):
            views = plain_views(*canvases.shape[:2])
            images = render(canvases, views, image_size)
            with self.runtime.autocast():
                embedding = self.backbone(images).embedding
            logits = self.classifier(embedding)
            labels = upload(self.index.labels[piece].astype(np.int64), device)
            losses.append(F.cross_entropy(logits, labels, reduction="none"))
            predictions.append(logits.argmax(dim=1))
        self.classifier.train(was_training)
        return torch.cat(losses).cpu().numpy(), torch.cat(predictions).cpu().numpy()


def macro_f1(labels: NDArray[np.integer], predictions: NDArray[np.integer]) -> float:
    """Over the classes among the true labels, as WILDS scores iWildCam."""
    classes = int(max(labels.max(), predictions.max())) + 1
    true, predicted, hits = (
        np.bincount(values, minlength=classes)
        for values in (labels, predictions, labels[labels == predictions])
    )
    return float((2 * hits[true > 0] / (true + predicted)[true > 0]).mean())
