"""What a build would cost. This opens no image, fetches no weights and writes nothing."""

import math

import numpy as np

from featcache.backbones.backbone import Backbone
from featcache.backbones.sources import stored_name
from featcache.backbones.weights import untrained_network
from featcache.cache.build.plan import (
    pixels_by_default,
    stored_shapes,
    stored_tokens,
    views_and_probes,
)
from featcache.cache.format.identity import table_kinds
from featcache.datasets import thumbnails
from featcache.datasets.catalogue import DIGITS, DIGITS_A_CLASS, bare, benchmark_named
from featcache.datasets.images import canvas_size
from featcache.datasets.listings import Use
from featcache.datasets.sources import find_dataset, list_dataset
from featcache.errors import SettingsError
from featcache.settings import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, BuildSettings
from featcache.views.parameters import VIEW

_INDEX_BYTES_AN_IMAGE = 100  # with a path of usual length


def estimate_build(settings: BuildSettings) -> dict[str, object]:
    """Of the whole cache, whatever exists of it already."""
    assert settings.dataset is not None
    if settings.weights and not settings.weights.is_file():
        raise SettingsError(f"--weights {settings.weights}: there is no such file.")
    is_present = find_dataset(settings.dataset, settings.data_dir) is not None
    benchmark: str | None
    if not is_present and (known := benchmark_named(settings.dataset)):
        dataset, benchmark, images = known.name, known.name, known.images
    elif not is_present and bare(settings.dataset) == bare(DIGITS):
        dataset, benchmark, images = DIGITS, None, 4 * 10 * DIGITS_A_CLASS
    else:
        listing = list_dataset(settings.dataset, settings.data_dir, use=Use.DEPLOY)
        dataset, benchmark, images = listing.name, listing.benchmark, len(listing)

    name = stored_name(settings.backbone or DEFAULT_BACKBONE)
    size = settings.image_size or DEFAULT_IMAGE_SIZE
    backbone, side = Backbone(name, untrained_network(name, size), size), canvas_size(size)
    backbone.warn_unless_patches_fit()
    views, probes = views_and_probes(settings, benchmark)
    shapes = stored_shapes(backbone, views)
    pixels = pixels_by_default(images, side, views) if settings.pixels is None else settings.pixels
    _, token_shape = stored_tokens(backbone, settings.tune_last)
    kinds = table_kinds(shapes, side, views, probes, token_shape, pixels=pixels).values()
    in_tables = sum(math.prod(kind.row_shape) * np.dtype(kind.dtype).itemsize for kind in kinds)
    has_thumbnails = benchmark is None and dataset != DIGITS
    in_index = _INDEX_BYTES_AN_IMAGE + (thumbnails.SIDE**2 if has_thumbnails else 0)
    return {
        "dataset": dataset,
        "is_present": is_present,
        "images": images,
        "backbone": name,
        "image_size": size,
        "views": views,
        "probes": probes,
        "tune_last": settings.tune_last,
        "pixels": pixels,
        "bytes": images * (in_tables + views * VIEW.itemsize + in_index),
        "frozen_passes": images * (1 + views),  # of one image: each view, and the image as it is
    }
