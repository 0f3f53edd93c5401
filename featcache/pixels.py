"""Canvases by row: from a cache's pixels, or decoded from the source to the same values."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash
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
    index = cache.index
    if not is_reachable(index.source):
        raise CacheError(
            f"The cache {cache.path} holds no pixels, and its images are no longer at "
            f"{index.source}. Name their place with --dataset."
        )
    decode = source_pixels(index, cache.identity.canvas_size)

    def read(rows: Rows) -> NDArray[np.uint8]:
        # A file may change while a run goes on, or change and keep its size and time.
        for row in rows:
            if not has_hash(path := index.root / index.paths[row], index.files["hash"][row]):
                raise CacheError(
                    f"The cache {cache.path} is stale: {path} has changed. Undo that, or touch "
                    "the file and build a cache of the images as they are:\n"
                    f"  {cache.build_command}"
                )
        return decode(rows)

    return read


def has_hash(path: Path, expected: NDArray[np.uint8]) -> bool:
    return xxhash.xxh3_128_digest(path.read_bytes()) == expected.tobytes()


def is_reachable(path: Path) -> bool:
    """A shared cache may name a place that only its builder may look at."""
    return os.access(path, os.R_OK)
