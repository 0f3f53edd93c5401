"""Blank frames: one flat colour, or a sensor's noise on black. No class fits them."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from featcache.cache.pixels import ReadCanvases
from featcache.stores.table import Rows

# Levels of a canvas, from 0 to 255. An ONNX file carries them too.
BLANK = {
    "flat_range": 3,  # a flat frame's channels span no more
    "grid": 8,  # noise evens out in this many cells a side, and a dim scene does not
    "dark_pixel": 64,  # no pixel of a dark frame is brighter, as a small object would be
    "dark_cell": 24,
    "dark_range": 8,  # of its cells
}


def is_blank(canvas: NDArray[np.uint8]) -> bool:
    image = Image.fromarray(canvas)
    pixels = _extrema(image)
    if np.ptp(pixels, axis=1).max() <= BLANK["flat_range"]:
        return True
    if pixels.max() > BLANK["dark_pixel"]:
        return False
    cells = _extrema(image.resize((BLANK["grid"], BLANK["grid"]), Image.Resampling.BOX))
    is_even = np.ptp(cells, axis=1).max() <= BLANK["dark_range"]
    return bool(is_even and cells.max() <= BLANK["dark_cell"])


def are_blank(canvases: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.array([is_blank(canvas) for canvas in canvases], bool)


class BlankWatch:
    """A reader of canvases that notes the blank ones, so that no image is decoded twice."""

    def __init__(self, read: ReadCanvases, count: int) -> None:
        self._read = read
        self._is_read = np.zeros(count, bool)
        self._is_blank = np.zeros(count, bool)

    def read(self, rows: Rows) -> NDArray[np.uint8]:
        canvases = self._read(rows)
        self._is_blank[rows], self._is_read[rows] = are_blank(canvases), True
        return canvases

    def are_blank(self, rows: Rows) -> NDArray[np.bool_]:
        for row in rows[~self._is_read[rows]]:
            self.read(np.array([row]))
        return self._is_blank[rows]


def _extrema(image: Image.Image) -> NDArray[np.int64]:
    """Each channel's least and greatest level."""
    return np.array(image.getextrema())
