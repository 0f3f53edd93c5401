"""Scores by class and by domain, with intervals that say how little a few images can tell."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest

from trainer.models.scores import balanced_accuracy
from trainer.runs.folder import Record

Numbers = NDArray[np.integer]


def interval(is_right: NDArray[np.bool_], groups: Numbers) -> list[float]:
    """Wilson's, at 95%. A group's images tell no more than one, so it takes Kish's sample size."""
    _, sizes = np.unique(groups, return_counts=True)
    count = round(len(groups) ** 2 / np.square(sizes).sum())
    bounds = binomtest(round(is_right.mean() * count), count).proportion_ci(method="wilson")
    return [float(bounds.low), float(bounds.high)]


def by_class(
    classes: list[str],
    labels: Numbers,
    predictions: Numbers,
    groups: Numbers,
    is_trained: NDArray[np.bool_],
) -> Record:
    """Of the classes among the labels. One that was never the answer has no precision."""
    is_right, scores = labels == predictions, {}
    for label in np.unique(labels).tolist():
        true, said = labels == label, predictions == label
        recall = float(is_right[true].mean())
        scores[classes[label]] = {
            "images": int(true.sum()),
            "accuracy": recall,
            "recall": recall,
            "recall_interval": interval(is_right[true], groups[true]),
            "predicted": int(said.sum()),
            "precision": float(is_right[said].mean()) if said.any() else None,
            "precision_interval": interval(is_right[said], groups[said]) if said.any() else None,
            "trained_on": int(is_trained[true | said].sum()),
        }
    return scores


def by_subset(
    names: list[str],
    ids: Numbers,
    labels: Numbers,
    predictions: Numbers,
    is_trained: NDArray[np.bool_],
) -> Record:
    """Such as by domain. `ids` has each image's place among the names."""
    scores = {}
    for number in np.unique(ids).tolist():
        among = ids == number
        scores[names[number]] = {
            "images": int(among.sum()),
            "accuracy": float((labels == predictions)[among].mean()),
            "balanced_accuracy": balanced_accuracy(labels[among], predictions[among]),
            "trained_on": int(is_trained[among].sum()),
        }
    return scores
