"""How well each class hangs together across domains (Wei et al. 2025). Lower is better."""

import logging
import statistics
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import single
from scipy.spatial.distance import squareform
from sklearn.metrics import euclidean_distances

from featcache.errors import DatasetError
from featcache.text import some
from trainer.analyses.embedders import at_most, open_embedder
from trainer.models.settings import UseSettings
from trainer.runs.folder import Record

log = logging.getLogger(__name__)

# All distances among this many take 200 MB.
IMAGES_A_CLASS = 5000


def connectivity(embeddings: NDArray[np.floating]) -> float | None:
    """(tau - mean) / deviation of the pairwise distances; None if those are all alike.

    tau is the smallest threshold that connects all points: single linkage's last merge.
    """
    distances = squareform(euclidean_distances(embeddings.astype(np.float64)), checks=False)
    deviation = distances.std() if len(distances) >= 2 else 0
    if not deviation:
        return None
    return float((single(distances)[-1, 2] - distances.mean()) / deviation)


def analyze_connectivity(path: Path, settings: UseSettings) -> Record:
    embedder = open_embedder(path, settings)
    by_class, sampled, left_out = {}, [], []
    for label, name in enumerate(embedder.index.classes):
        if name == embedder.unlabelled:
            continue
        rows = np.flatnonzero(embedder.index.labels == label)
        if len(rows) > IMAGES_A_CLASS:
            sampled.append(name)
        value = connectivity(embedder.embed(at_most(IMAGES_A_CLASS, rows))) if len(rows) else None
        if value is None:
            left_out.append(name)
        else:
            by_class[name] = value
    if not by_class:
        raise DatasetError("Connectivity needs a class with three different images.")
    if sampled:
        log.warning(f"A sample of {IMAGES_A_CLASS:,} images stands for each of {some(sampled)}.")
    if left_out:
        log.warning(f"Left out, for want of three different images: {some(left_out)}.")
    return {
        "embedding": embedder.name,
        "dataset": embedder.index.name,
        "mean": statistics.fmean(by_class.values()),
        "max": max(by_class.values()),
        "by_class": by_class,
        "sampled": sampled,
    }
