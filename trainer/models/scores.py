"""Loss, accuracy and calibration from logits, alike for a run, a probe and a soup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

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
    balanced_loss: float  # likewise


@dataclass(frozen=True)
class GroupScores(Scores):
    """Of one group of images, with its logits, so that calibration takes no pass of its own."""

    logits: Tensor = field(compare=False, repr=False)
    labels: Tensor = field(compare=False, repr=False)
    domains: NDArray[np.int32] = field(compare=False, repr=False)


Scorer = Callable[[Rows], GroupScores]


def scores_of(logits: Tensor, index: Index, rows: Rows) -> GroupScores:
    labels = torch.from_numpy(index.labels[rows].astype(np.int64))
    return _scores(logits, labels, index.domain_ids[rows])


def _scores(logits: Tensor, targets: Tensor, domains: NDArray[np.int32]) -> GroupScores:
    losses = F.cross_entropy(logits, targets, reduction="none").numpy()
    labels, predictions = targets.numpy(), logits.argmax(dim=1).numpy()
    is_right = predictions == labels
    return GroupScores(
        float(losses.mean(dtype=np.float64)),
        float(is_right.mean()),
        macro_f1(labels, predictions),
        min(float(is_right[domains == domain].mean()) for domain in np.unique(domains)),
        balanced_accuracy(labels, predictions),
        float(_class_means(losses, labels).mean()),
        logits,
        targets,
        domains,
    )


def mean_scores(groups: Sequence[Scores]) -> Scores:
    return Scores(
        float(np.mean([group.loss for group in groups])),
        float(np.mean([group.accuracy for group in groups])),
        float(np.mean([group.macro_f1 for group in groups])),
        min(group.worst_domain_accuracy for group in groups),
        float(np.mean([group.balanced_accuracy for group in groups])),
        float(np.mean([group.balanced_loss for group in groups])),
    )


def pooled_scores(groups: Sequence[GroupScores]) -> GroupScores:
    return _scores(*_joined(groups), np.concatenate([group.domains for group in groups]))


def validation_scores(split: Split, groups: Sequence[GroupScores]) -> Scores:
    """DomainBed's mean over domains, but pooled on own data, whose domains may be tiny."""
    return pooled_scores(groups) if split.is_grouped else mean_scores(groups)


def validation_record(split: Split, groups: Sequence[GroupScores], metric: str) -> Record:
    names = ["loss", "accuracy", metric, *(["balanced_loss"] if split.is_grouped else [])]
    scores = validation_scores(split, groups)
    return {f"val_{name}": getattr(scores, name) for name in names}


def balanced_accuracy(labels: NDArray[np.integer], predictions: NDArray[np.integer]) -> float:
    """The mean recall of the classes among the true labels."""
    return float(_class_means(predictions == labels, labels).mean())


def worst_class(
    labels: NDArray[np.integer], predictions: NDArray[np.integer], classes: Sequence[str]
) -> Record:
    """The class with the lowest recall. Of equals, the rarest."""
    present, counts = np.unique(labels, return_counts=True)
    recalls = _class_means(predictions == labels, labels)
    worst = np.lexsort((counts, recalls))[0]
    return {
        "name": classes[present[worst]],
        "recall": float(recalls[worst]),
        "images": int(counts[worst]),
    }


def worst_class_of(groups: list[GroupScores], classes: Sequence[str]) -> Record:
    logits, labels = _joined(groups)
    return worst_class(labels.numpy(), logits.argmax(dim=1).numpy(), classes)


def class_record(
    split: Split, classes: Sequence[str], validation: list[GroupScores], tests: list[GroupScores]
) -> Record:
    """What a result on own data says of single classes."""
    if not split.is_grouped:
        return {}
    labels = torch.cat([group.labels for group in validation])
    scored = set(labels.tolist())
    return {
        "val_images": len(labels),
        "val_worst_class": worst_class_of(validation, classes),
        "test_worst_class": worst_class_of(tests, classes) if tests else None,
        "unscored_classes": [name for label, name in enumerate(classes) if label not in scored],
    }


def _class_means(values: NDArray[Any], labels: NDArray[np.integer]) -> NDArray[np.float64]:
    counts = np.bincount(labels)
    return np.asarray(np.bincount(labels, values)[counts > 0] / counts[counts > 0])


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


def add_details_by_domain(
    record: Record,
    split: Split,
    classes: Sequence[str],
    calibration: Calibration,
    tests: list[GroupScores],
) -> None:
    """To what `score_held_out` gave, once there is a calibration."""
    if "test_by_domain" not in record:
        return
    for of_domain, group in zip(record["test_by_domain"].values(), tests, strict=True):
        errors = calibration_errors(calibration, group.logits, group.labels)
        of_domain["calibration_error"] = errors["error_after"]
        if split.is_grouped:
            of_domain["worst_class"] = worst_class_of([group], classes)


def _joined(groups: Sequence[GroupScores]) -> tuple[Tensor, Tensor]:
    logits = torch.cat([group.logits for group in groups])
    return logits, torch.cat([group.labels for group in groups])
