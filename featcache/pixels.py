"""Canvases by row: from a cache's pixels, or decoded from the source to the same values."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from featcache.cache.identity import PIXELS
from featcache.cache.reading import Cache
from featcache.datasets.decoding import read_canvas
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
    if not cache.index.source.exists():
        raise CacheError(
            f"The cache {cache.path} holds no pixels, and its images are no longer at "
            f"{cache.index.source}. Name their place with --dataset."
        )
    return source_pixels(cache.index, cache.identity.canvas_size)
