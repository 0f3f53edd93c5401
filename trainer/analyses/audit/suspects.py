"""Labels that a probe disagrees with, where it has seen neither the image nor a copy of it."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from featcache.datasets.index import Index
from featcache.stores.table import Rows
from trainer.data.folds import FOLDS, MOST_IMAGES, Folds
from trainer.data.labels import NO_LABEL
from trainer.engine.linear import Examples, fit_folds, fold_logits, pieces
from trainer.models.calibration import Calibration

_FEWEST_OF_A_CLASS = 50  # that a sample keeps
_PENALTIES = (0.3, 0.1, 0.03, 0.01)  # weaker ones learn the wrong labels
_UNLIKELY = 5  # times less likely than another class


class Suspect(NamedTuple):
    probability: float  # of its label
    row: int
    suggested: str
    confidence: float  # in the suggestion


class RareClass(NamedTuple):
    name: str
    images: int
    groups: int


class Verdict(NamedTuple):
    suspects: list[Suspect]  # the likeliest first
    judged: int  # images
    rare: list[RareClass]


def judge_labels(examples: Examples, groups: NDArray[np.integer]) -> Verdict:
    index = examples.index
    rare = _rare_classes(index, groups)
    common = [label for label in range(len(index.classes)) if label not in rare]
    rows = np.flatnonzero(np.isin(index.labels, common))
    folds = Folds.over(index, rows, groups, seed=0, must_train=rows[:0])
    if len(common) < 2 or not folds.is_cross_validated:
        return Verdict([], 0, list(rare.values()))
    stacked, calibration = _fitted(examples, _sample(index, folds))
    suspects = []
    for scored, scored_by in zip(pieces(folds.scored), pieces(folds.scored_by), strict=True):
        logits = fold_logits(examples, stacked, scored, scored_by).double()
        suspects += _disagreements(index, scored, calibration.confidences(logits).numpy())
    return Verdict(sorted(suspects), len(folds.scored), list(rare.values()))


def _fitted(examples: Examples, folds: Folds) -> tuple[nn.Linear, Calibration]:
    """Twice, the second time without the labels that the first finds unlikely."""
    rows, labels = folds.scored, examples.index.labels[folds.scored].astype(np.int64)
    stacked, penalty, _ = fit_folds(examples, folds, _PENALTIES)
    logits = fold_logits(examples, stacked, rows, folds.scored_by).numpy()
    is_unlikely = logits.max(axis=1) - logits[np.arange(len(rows)), labels] > np.log(_UNLIKELY)
    # A class that is mostly unlikely is hard, and would be lost.
    is_unlikely &= 2 * np.bincount(labels, is_unlikely)[labels] < np.bincount(labels)[labels]
    if is_unlikely.any():
        likely = folds.only(np.flatnonzero(~np.isin(folds.rows, rows[is_unlikely])))
        stacked, _, _ = fit_folds(examples, likely, [penalty])
    final = fold_logits(examples, stacked, rows, folds.scored_by)
    return stacked, Calibration.fitted(final, torch.from_numpy(labels))


def _rare_classes(index: Index, groups: NDArray[np.integer]) -> dict[int, RareClass]:
    """Those without a group for each fold. Their right labels would look wrong too."""
    has_label, classes = index.labels != NO_LABEL, len(index.classes)
    pairs = np.stack([index.labels, groups])[:, has_label]
    images = np.bincount(pairs[0], minlength=classes).tolist()
    counts = np.bincount(np.unique(pairs, axis=1)[0], minlength=classes).tolist()
    return {
        label: RareClass(name, images[label], counts[label])
        for label, name in enumerate(index.classes)
        if counts[label] < FOLDS
    }


def _sample(index: Index, folds: Folds) -> Folds:
    """What the probes are fitted to, so that a large dataset costs little more than reading it."""
    if len(folds.rows) <= MOST_IMAGES:
        return folds
    labels = index.labels[folds.rows]
    each = max(MOST_IMAGES // len(np.unique(labels)), _FEWEST_OF_A_CLASS)
    by_content = np.lexsort(index.files["hash"][folds.rows].T)
    kept = np.sort(
        np.concatenate([by_content[labels[by_content] == x][:each] for x in np.unique(labels)])
    )
    return folds.only(kept)


def _disagreements(index: Index, rows: Rows, confidences: NDArray[np.float64]) -> list[Suspect]:
    labels, best = index.labels[rows], confidences.argmax(axis=1)
    return [
        Suspect(
            float(confidences[place, labels[place]]),
            int(rows[place]),
            index.classes[int(best[place])],
            float(confidences[place, best[place]]),
        )
        for place in np.flatnonzero(best != labels).tolist()
    ]
