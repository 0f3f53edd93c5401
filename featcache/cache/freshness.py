"""Whether a cache still matches its images and its network."""

import dataclasses
from pathlib import Path

import numpy as np

from featcache.backbones.backbone import Backbone
from featcache.cache.computing import frozen_outputs
from featcache.cache.reading import Cache
from featcache.datasets.index import Listing
from featcache.datasets.indexing import changes
from featcache.datasets.locating import list_dataset
from featcache.errors import CacheError, DatasetError, first_few
from featcache.pixels import cache_pixels
from featcache.runtime import Runtime
from featcache.stores.table import Rows

# Of the distance between stored and recomputed anchors, over their length. A wrong view or wrong
# signs give several times more; a GPU's TF32 convolutions set the first.
_TOLERANCES = {"fp32": 0.02, "fp16": 0.03, "bf16": 0.08}


def source_changes(cache: Cache, listing: Listing | None = None) -> list[str]:
    """How the images differ from those cached: `listing`, else the source if it is still there."""
    index = cache.index
    if listing is None:
        if not index.source.exists():
            return []
        try:
            listing = list_dataset(str(index.source), Path(), quiet=True)
        except DatasetError as error:
            # An emptied folder or an unmounted disk is a source that is gone.
            is_gone = not any((index.root / path).exists() for path in index.paths)
            return [] if is_gone else [str(error)]
    return changes(index, listing)


def stale(cache: Cache, differences: list[str], listing: Listing | None = None) -> CacheError:
    manifest = cache.manifest
    if listing is not None:
        origin = dataclasses.replace(manifest.origin, source=str(listing.source))
        manifest = dataclasses.replace(manifest, origin=origin)
    return CacheError(
        f"The cache {cache.path} is stale: the images in {manifest.origin.source} are not those "
        f"that it was built from.\n{first_few(differences)}\n"
        f"Undo that, or build a cache of the images as they are:\n"
        f"  {manifest.build_command(cache.path)}"
    )


def check_weights(cache: Cache, backbone: Backbone) -> None:
    if backbone.pretrained_hash != cache.identity.weights:
        raise CacheError(
            f"The cache {cache.path} was made with other weights ({cache.identity.weights[:12]}) "
            f"than this {backbone.name} has ({backbone.pretrained_hash[:12]}). Name the cache's "
            "weights with --weights, or build a cache with these."
        )


def check_anchors(cache: Cache, backbone: Backbone, runtime: Runtime, rows: Rows) -> float:
    """Recompute a view of each row with the pre-trained `backbone`; the largest relative error."""
    check_weights(cache, backbone)
    numbers = np.arange(len(rows)) % cache.identity.views
    exact = dataclasses.replace(runtime, precision="fp32")
    fresh = frozen_outputs(
        backbone,
        exact,
        cache_pixels(cache)(rows),
        cache.views[numbers, rows],
        cache.identity.probes,
    ).sketches.astype(np.float32)
    distances = np.linalg.norm(cache.sketches(rows, numbers) - fresh, axis=(1, 2))
    errors = distances / np.maximum(np.linalg.norm(fresh, axis=(1, 2)), 1e-12)
    if errors.max() > _TOLERANCES[cache.identity.precision]:
        raise CacheError(
            f"The cache {cache.path} does not hold what {backbone.name} computes here: the anchors "
            f"of {cache.index.paths[rows[errors.argmax()]]} are {errors.max():.0%} off. "
            "Remove it with `dccl cache remove` and build it again."
        )
    return float(errors.max())
