"""TIFFs with white as zero, which the caches and models of earlier releases hold as negatives."""

from featcache.datasets.folders import has_image_suffix
from featcache.datasets.images import is_min_white
from featcache.datasets.index import Listing
from featcache.datasets.levels import heeds_min_is_white

_SAMPLED = 1000  # headers, since reading all of a large dataset's would hold up each run


def negative_images(index: Listing) -> list[str]:
    """Those that its decoding shows as negatives, among an even sample of its TIFFs."""
    if index.decoding == "plain" or heeds_min_is_white(index.decoding):
        return []
    tiffs = [
        path
        for path in index.paths
        if path.lower().endswith((".tif", ".tiff")) or not has_image_suffix(path)
    ]
    sample = tiffs[:: len(tiffs) // _SAMPLED + 1]
    return [path for path in sample if is_min_white(index.root / path)]
