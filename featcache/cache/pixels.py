"""Canvases by row: from a cache's pixels, or decoded from the source to the same values."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featcache.cache.format.identity import PIXELS
from featcache.cache.reader import Cache
from featcache.datasets.images import read_canvas, read_if_unchanged
from featcache.datasets.index import Index
from featcache.errors import CacheError
from featcache.stores.table import Rows

ReadCanvases = Callable[[Rows], NDArray[np.uint8]]


def source_pixels(index: Index, canvas_size: int) -> ReadCanvases:
    def read(rows: Rows) -> NDArray[np.uint8]:
        files = (index.root / index.paths[row] for row in rows)
        return np.stack([read_canvas(file, canvas_size, index.decoding) for file in files])

    return read


def cache_pixels(cache: Cache) -> ReadCanvases:
    if cache.manifest.has_pixels:
        return cache.table(PIXELS).read
    index = cache.index
    if not is_reachable(index.source):
        raise CacheError(
            f"The cache {cache.path} holds no pixels, and its images are no longer at "
            f"{index.source}. Name their place with --dataset."
        )
    side = cache.identity.canvas_size

    def read(row: int) -> NDArray[np.uint8]:
        # A file may change while a run goes on, or in a way that `stat` does not show.
        path = index.root / index.paths[row]
        canvas = read_if_unchanged(path, index.files["hash"][row], side, index.decoding)
        if canvas is None:
            raise CacheError(
                f"The cache {cache.path} is stale: {path} has changed. Undo that, or "
                f"build a cache of the images as they are:\n  {cache.build_command}"
            )
        return canvas

    return lambda rows: np.stack([read(row) for row in rows])


def is_reachable(path: Path) -> bool:
    """A shared cache may name a place that only its builder may look at."""
    return os.access(path, os.R_OK)
