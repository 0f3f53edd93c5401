"""A view of an image as a record of parameters, which can be stored and replayed."""

import os
from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import NDArray

Views = NDArray[np.void]
Seeds = NDArray[np.uint64]
Floats = NDArray[np.float64]

VIEW = np.dtype(
    [
        ("box", "<i2", (4,)),  # top, left, height and width of the crop, on the canvas
        ("flip", "?"),
        ("jitter", "<f4", (4,)),  # brightness, contrast, saturation and hue
        ("order", "u1", (4,)),  # the jitters' numbers, in the order applied
        ("grey", "?"),
        ("sketch_seed", "<u4"),
    ]
)
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
NO_JITTER = (1.0, 1.0, 1.0, 0.0)
JITTER_STRENGTHS = {
    "standard": (0.3, 0.3, 0.3, 0.3),
    "aggressive": (0.4, 0.4, 0.4, 0.1),
    "none": (0.0, 0.0, 0.0, 0.0),
}

_SMALLEST_AREA = 0.7
_WIDEST_ASPECT = 4 / 3
_CROP_ATTEMPTS = 10
_FLIP_CHANCE = 0.5
_GREY_CHANCE = 0.1


def stored_seeds(view_seed: int, paths: Iterable[str], number: int) -> Seeds:
    """The seeds of a cache's view `number`. They depend on no other image, so builds agree."""
    keys = (os.fsencode(f"{view_seed}/{number}/{path}") for path in paths)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64)


def draw_views(
    seeds: Seeds, files: NDArray[np.void], canvas_size: int, augment: str, flip: bool = True
) -> Views:
    """One random view for each seed, of the image whose width and height `files` gives."""
    draws = np.split(
        _uniforms(seeds, 13 + 2 * _CROP_ATTEMPTS), np.cumsum([1, 1, 1, 4, 4, 2, _CROP_ATTEMPTS]), 1
    )
    mirrored, grey, sketch_seed, jitter, order, places, areas, aspects = draws
    sizes = np.stack([files["height"], files["width"]], axis=1).astype(np.float64)

    views = np.zeros(len(seeds), VIEW)
    views["box"] = _boxes(sizes, areas, aspects, places, canvas_size)
    views["flip"] = mirrored[:, 0] < _FLIP_CHANCE * flip
    views["jitter"] = NO_JITTER + (2 * jitter - 1) * JITTER_STRENGTHS[augment]
    views["order"] = order.argsort(axis=1)
    views["grey"] = grey[:, 0] < _GREY_CHANCE * (augment != "none")
    views["sketch_seed"] = sketch_seed[:, 0] * 2**32
    return views


def plain_views(count: int, canvas_size: int) -> Views:
    """The whole image, unchanged: the view for evaluation."""
    views = np.zeros(count, VIEW)
    views["box"] = (0, 0, canvas_size, canvas_size)
    views["jitter"] = NO_JITTER
    views["order"] = range(4)
    return views


def _uniforms(seeds: Seeds, count: int) -> Floats:
    """SplitMix64, a stream for each seed at once. No library's generator is promised to last."""
    words = seeds[:, None] + np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return np.asarray(((words ^ (words >> 31)) >> 11) / 2**53)


def _boxes(
    sizes: Floats, areas: Floats, aspects: Floats, places: Floats, canvas_size: int
) -> Floats:
    """Crops drawn on the original images, as torchvision draws them, and mapped to the canvas.

    The first attempt that fits wins. Where none does, the crop is the largest of an allowed
    aspect, in the centre.
    """
    area = (_SMALLEST_AREA + (1 - _SMALLEST_AREA) * areas) * sizes.prod(axis=1, keepdims=True)
    aspect = _WIDEST_ASPECT ** (2 * aspects - 1)
    shares = np.sqrt(np.stack([area / aspect, area * aspect], axis=2)).round() / sizes[:, None]
    fits = (shares <= 1).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    first = shares[np.arange(len(sizes)), fits.argmax(axis=1)]
    largest = np.minimum(1, _WIDEST_ASPECT * sizes[:, ::-1] / sizes)

    extents = np.maximum(1, (np.where(found, first, largest) * canvas_size).round())
    corners = np.floor(np.where(found, places, 0.5) * (canvas_size - extents + 1))
    return np.concatenate([corners, extents], axis=1)
