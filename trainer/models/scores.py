"""Loss, accuracy and calibration from logits, alike for a run, a probe and a soup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from featcache.datasets.index import Index
from featcache.stores.table import Rows
from trainer.data.splits import Split
from trainer.models.calibration import Calibration, calibration_errors
from trainer.recipe import CHOSEN_DOMAINS
from trainer.runs.folder import Record


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float
    macro_f1: float
    worst_domain_accuracy: float
    balanced_accuracy: float  # the mean over the classes among the true labels


@dataclass(frozen=True)
class GroupScores(Scores):
    """Of one group of images, with its logits, so that calibration takes no pass of its own."""

    logits: Tensor = field(compare=False, repr=False)
    labels: Tensor = field(compare=False, repr=False)


Scorer = Callable[[Rows], GroupScores]


def scores_of(logits: Tensor, index: Index, rows: Rows) -> GroupScores:
    labels, domains = index.labels[rows].astype(np.int64), index.domain_ids[rows]
    losses = F.cross_entropy(logits, torch.from_numpy(labels), reduction="none")
    predictions = logits.argmax(dim=1).numpy()
    is_right = predictions == labels
    return GroupScores(
        float(losses.numpy().mean(dtype=np.float64)),
        float(is_right.mean()),
        macro_f1(labels, predictions),
        min(float(is_right[domains == domain].mean()) for domain in np.unique(domains)),
        float(np.mean([is_right[labels == label].mean() for label in np.unique(labels)])),
        logits,
        torch.from_numpy(labels),
    )


def mean_scores(groups: Sequence[Scores]) -> Scores:
    return Scores(
        float(np.mean([group.loss for group in groups])),
        float(np.mean([group.accuracy for group in groups])),
        float(np.mean([group.macro_f1 for group in groups])),
        min(group.worst_domain_accuracy for group in groups),
        float(np.mean([group.balanced_accuracy for group in groups])),
    )


def macro_f1(labels: NDArray[np.integer], predictions: NDArray[np.integer]) -> float:
    """Over the classes among the true labels, as WILDS scores iWildCam."""
    classes = int(max(labels.max(), predictions.max())) + 1
    true, predicted, hits = (
        np.bincount(values, minlength=classes)
        for values in (labels, predictions, labels[labels == predictions])
    )
    return float((2 * hits[true > 0] / (true + predicted)[true > 0]).mean())


def score_held_out(protocol: str, split: Split, score: Scorer) -> tuple[list[GroupScores], Record]:
    """The scores of each group of test images, and what a result says of them."""
    if protocol == CHOSEN_DOMAINS:
        groups = [score(rows) for rows in split.tests.values()]
    else:
        groups = [score(split.test)] if len(split.test) else []
    mean = mean_scores(groups) if groups else None
    record: Record = {
        f"test_{name}": getattr(mean, name) if mean else None
        for name in ("accuracy", "macro_f1", "worst_domain_accuracy", "balanced_accuracy")
    }
    if protocol == CHOSEN_DOMAINS:
        record["test_by_domain"] = {
            domain: {
                name: getattr(group, name) for name in ("accuracy", "macro_f1", "balanced_accuracy")
            }
            for domain, group in zip(split.held_out, groups, strict=True)
        }
    if len(split.source_test):
        of_sources = score(split.source_test)
        record["source_test_accuracy"] = of_sources.accuracy
        record["source_test_balanced_accuracy"] = of_sources.balanced_accuracy
    return groups, record


def calibrate(
    validation: list[GroupScores], tests: list[GroupScores], largest_logits: Tensor | None = None
) -> tuple[Calibration, Record]:
    """Fitted to validation alone, with what a result says of it."""
    calibration = Calibration.fitted(*_joined(validation), largest_logits)
    record: Record = {"temperature": calibration.temperature}
    record |= calibration_errors(calibration, *_joined(validation), "val_")
    if not tests:
        return calibration, record | {"test_error_before": None, "test_error_after": None}
    return calibration, record | calibration_errors(calibration, *_joined(tests), "test_")


def _joined(groups: list[GroupScores]) -> tuple[Tensor, Tensor]:
    logits = torch.cat([group.logits for group in groups])
    return logits, torch.cat([group.labels for group in groups])
