"""Near-copies: the split's, which are of one class and domain, and those across them."""

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.groups import groups_of
from featcache.datasets.index import Index
from featcache.datasets.thumbnails import SIDE, Numbers, join_frames
from featcache.stores.table import Rows
from trainer.engine.linear import Embeddings, pieces

_LEAST_SIMILARITY = 0.95
_WIDTH = SIDE * SIDE  # that `join_frames` takes
_SAMPLE = 200
_NEIGHBOUR = 4  # the nearer ones may be copies
_CLOSER = 5  # times than that neighbour usually is

Vectors = NDArray[np.float32]


def near_copies(index: Index, embeddings: Embeddings) -> Numbers:
    """A group's number for each row."""
    groups = groups_of(index, copies_only=True).numbers
    vectors = _projected(embeddings, len(index))
    threshold = max(_LEAST_SIMILARITY, 1 - _usual_distance(vectors, groups) / _CLOSER)
    joined = join_frames(vectors, groups, threshold, most=len(index))
    assert joined is not None
    return joined


def members(index: Index, groups: Numbers) -> list[Rows]:
    """Of each group of several. First those whose labels differ, then those whose domains do."""
    rows = np.flatnonzero(np.bincount(groups)[groups] > 1)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    found = np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1) if len(rows) else []

    def rank(group: Rows) -> tuple[bool, bool, int]:
        return not labels_differ(index, group), not domains_differ(index, group), int(group[0])

    return sorted(found, key=rank)


def labels_differ(index: Index, rows: Rows) -> bool:
    labels = index.labels[rows]
    return len(np.unique(labels[labels >= 0])) > 1


def domains_differ(index: Index, rows: Rows) -> bool:
    return len(np.unique(index.domain_ids[rows])) > 1


def _projected(embeddings: Embeddings, count: int) -> Vectors:
    """Centred and of unit length. A random projection keeps near angles, and saves memory."""
    width = embeddings(np.arange(1)).shape[1]
    projection = np.random.RandomState(0).standard_normal((width, _WIDTH)).astype(np.float32)
    vectors = np.empty((count, _WIDTH), np.float32)
    for rows in pieces(np.arange(count)):
        vectors[rows] = embeddings(rows).astype(np.float32) @ projection
    vectors -= vectors.mean(axis=0)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)
    return vectors


def _usual_distance(vectors: Vectors, groups: Numbers) -> float:
    """To a near neighbour in another group. With a fixed camera, all images are close."""
    distances = []
    for row in range(0, len(vectors), max(1, len(vectors) // _SAMPLE)):
        others = (1 - vectors @ vectors[row])[groups != groups[row]]
        if len(others) >= _NEIGHBOUR:
            distances.append(np.partition(others, _NEIGHBOUR - 1)[_NEIGHBOUR - 1])
    return float(np.median(distances)) if distances else 0.0
