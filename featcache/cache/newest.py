"""Among caches of one dataset at different times, those of the dataset as it was last seen."""

import logging
from collections.abc import Sequence

import numpy as np

from featcache.cache.format.layout import MANIFEST
from featcache.cache.freshness import has_source, source_changes
from featcache.cache.reader import Cache
from featcache.errors import one_line
from featcache.text import counted

log = logging.getLogger(__name__)


def without_outdated(caches: Sequence[Cache]) -> list[Cache]:
    """Of caches that are not known to be stale. Without its images, a cache cannot show that."""
    kept = []
    for cache in caches:
        newer = None if has_source(cache) else _successor(cache, caches)
        if newer is None:
            kept.append(cache)
        elif not has_source(newer):
            log.info(
                f"The images of {one_line(cache.manifest.origin.name)} are not here to compare. "
                f"Taking the newest cache's {counted(len(newer), 'image')}, and not the "
                f"{len(cache):,} of {cache.path}."
            )
    return kept


def current_version(caches: Sequence[Cache]) -> Cache | None:
    """The one that is meant, if they are of one network and of one dataset at different times."""
    networks = {(c.identity.backbone, c.identity.weights, c.identity.image_size) for c in caches}
    if len(networks) > 1 or not all(_is_same_dataset(caches[0], other) for other in caches):
        return None
    current = without_outdated([cache for cache in caches if not source_changes(cache)])
    if len(current) > 1:
        return None
    newest = current[0] if current else max(caches, key=_recency)
    log.info(f"Using {newest.path}, the {'current' if current else 'newest'} one of those caches.")
    return newest


def _successor(cache: Cache, caches: Sequence[Cache]) -> Cache | None:
    versions = [other for other in caches if _is_same_dataset(cache, other)]
    newest = max(versions, key=_recency)
    return None if newest.identity.images == cache.identity.images else newest


def _is_same_dataset(cache: Cache, other: Cache) -> bool:
    """A name such as `photos` is not enough: it must be the same place, or have moved."""
    ours, theirs = cache.manifest.origin, other.manifest.origin
    if ours.source == theirs.source:
        return True
    if ours.name != theirs.name:
        return False
    hashes = [np.ascontiguousarray(each.index.files["hash"]).view("S16") for each in (cache, other)]
    return bool(np.isin(hashes[0], hashes[1]).any())


def _recency(cache: Cache) -> tuple[bool, int, int]:
    """Its images' last change goes before its own, which a copy of the cache loses."""
    stamps = cache.index.stamps
    last_change = 0 if stamps is None else int(stamps["changed_ns"].max())
    return has_source(cache), last_change, (cache.path / MANIFEST).stat().st_mtime_ns
