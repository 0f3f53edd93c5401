"""Small grey thumbnails, and the search among them for near-identical frames."""

from collections.abc import Iterator
from functools import cache
from typing import Any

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
_SAME_LIGHT = 1.5  # grey levels

Thumbnails = NDArray[np.uint8]  # (images, SIDE * SIDE)
Numbers = NDArray[np.int64]


def thumbnail(picture: Picture) -> NDArray[np.uint8]:
    grey = Image.fromarray(picture.deep.values) if picture.deep else picture.image.convert("L")
    values = _shrunk(grey)
    if picture.deep:  # stretched, since the dataset's white is not known yet
        values = values.astype(np.float64) - values.min()
        values = np.rint(values * 255 / (values.max() or 1))
    return values.astype(np.uint8)


def canvas_thumbnail(canvas: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Of a cache's pixels, where the file is gone."""
    return _shrunk(Image.fromarray(canvas).convert("L"))


def _shrunk(grey: Image.Image) -> NDArray[Any]:
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BOX)).ravel()


def join_frames(
    thumbnails: Thumbnails | NDArray[np.float32],
    groups: Numbers,
    threshold: float,
    most: int,
    *,
    lit_alike: bool = False,
) -> Numbers | None:
    """The `groups`, joined where two images correlate above `threshold`.

    None if that makes one of more than `most` images. A flat image correlates with nothing.
    With `lit_alike`, the two must have the same brightness and contrast as well.
    """
    vectors = thumbnails.astype(np.float32)
    means = vectors.mean(axis=1)
    vectors -= means[:, None]
    lengths = np.linalg.norm(vectors, axis=1)
    vectors /= np.maximum(lengths, 1e-6)[:, None]
    light = np.stack([means, lengths / SIDE], axis=1)
    for tree in range(_TREES if len(vectors) > _BLOCK else 1):
        found = []
        for rows in _blocks(np.arange(len(vectors)), _directions(tree) @ vectors.T):
            block, numbers = vectors[rows], groups[rows]
            is_pair = (block @ block.T > threshold) & (numbers[:, None] < numbers)
            found.append(rows[np.stack(np.divmod(np.flatnonzero(is_pair), len(rows)))])
        pairs = np.hstack(found)
        if lit_alike:
            pairs = pairs[:, np.abs(light[pairs[0]] - light[pairs[1]]).max(axis=1) < _SAME_LIGHT]
        groups = merged(groups, groups[pairs])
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
