"""Small grey thumbnails, and the search among them for near-identical frames."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from featcache.datasets.images import Picture

SIDE = 16
DECODED_SIDE = 2 * SIDE  # a JPEG is not shrunk past this while it is decoded

# Images are compared within blocks of alike ones, which random projections find. One tree parts
# two frames at a correlation of 0.95 about once in ten cuts, so there are several trees.
_BLOCK = 128
_TREES = 10
_DEEPEST = 24

Thumbnails = NDArray[np.uint8]  # (images, SIDE * SIDE)
Numbers = NDArray[np.int64]


def thumbnail(picture: Picture) -> NDArray[np.uint8]:
    """Stretched to the full range, so that it does not depend on a deep image's white."""
    grey = Image.fromarray(picture.deep.values) if picture.deep else picture.image.convert("L")
    values = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BOX), np.float64).ravel()
    values = values - values.min()
    return np.asarray(np.rint(values * 255 / (values.max() or 1)), np.uint8)


def join_frames(
    thumbnails: Thumbnails, groups: Numbers, threshold: float, most: int
) -> Numbers | None:
    """The `groups`, joined where two images correlate above `threshold`.

    None if that makes one of more than `most` images. A flat image correlates with nothing.
    """
    vectors = thumbnails.astype(np.float32)
    vectors -= vectors.mean(axis=1, keepdims=True)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)
    for tree in range(_TREES if len(vectors) > _BLOCK else 1):
        pairs = []
        for rows in _blocks(np.arange(len(vectors)), _directions(tree) @ vectors.T):
            block, numbers = vectors[rows], groups[rows]
            first, second = np.nonzero((block @ block.T > threshold) & (numbers[:, None] < numbers))
            pairs.append(np.stack([numbers[first], numbers[second]]))
        groups = merged(groups, np.hstack(pairs))
        if np.bincount(groups).max() > most:
            return None
    return groups


def merged(groups: Numbers, pairs: Numbers) -> Numbers:
    """The groups, numbered anew once each column of `pairs` has made two of them one."""
    if not pairs.size:
        return groups
    from scipy.sparse import coo_array, csgraph  # slow to import

    count = int(groups.max()) + 1
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(count, count))
    _, components = csgraph.connected_components(graph, directed=False)
    return np.asarray(components[groups], np.int64)


def _blocks(rows: Numbers, projections: NDArray[np.float32]) -> Iterator[Numbers]:
    """Halves the rows along each projection in turn, down to full blocks."""
    if len(rows) <= _BLOCK:
        yield rows
        return
    cut = _BLOCK * round(len(rows) / _BLOCK / 2)
    rows = rows[np.argpartition(projections[0, rows], cut)]
    yield from _blocks(rows[:cut], projections[1:])
    yield from _blocks(rows[cut:], projections[1:])


@cache
def _directions(tree: int) -> NDArray[np.float32]:
    return np.random.RandomState(tree).standard_normal((_DEEPEST, SIDE * SIDE)).astype(np.float32)
