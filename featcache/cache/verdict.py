"""The thorough check: every byte of a cache, every image of its source, and some anchors anew."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from featcache.cache.format.manifest import read_manifest
from featcache.cache.freshness import (
    check_anchors,
    has_source,
    network_of,
    source_changes,
    stale,
    warn_if_dark,
)
from featcache.cache.reader import Cache, finished_cache
from featcache.cache.select import at_its_source
from featcache.datasets.listings import Use
from featcache.datasets.sources import list_dataset
from featcache.device.runtime import Runtime
from featcache.errors import CacheError
from featcache.progress import track
from featcache.settings import SharedSettings

log = logging.getLogger(__name__)


@dataclass
class Verdict:
    """What was found up to the first check that failed."""

    path: Path
    files: int = 0
    bytes: int = 0
    damaged: list[str] = field(default_factory=list)
    source: str = "not checked"  # or unchanged, changed, gone
    changes: list[str] = field(default_factory=list)
    anchors_recomputed: int = 0
    largest_anchor_error: float | None = None
    error: CacheError | None = None

    def summary(self) -> dict[str, Any]:
        error = self.error and str(self.error)
        return {"sound": not self.error, **vars(self), "path": str(self.path), "error": error}


def verify_cache(path: Path, settings: SharedSettings, sample: int) -> Verdict:
    """`settings` may name the dataset's new place, the weights and the device."""
    runtime = Runtime.choose(settings.device)
    verdict = Verdict(path)
    try:
        cache = finished_cache(path, read_manifest(path))
        _check_files(cache, verdict)
        _check_source(cache, settings, verdict)
        if verdict.source == "gone" and not cache.manifest.has_pixels:
            log.warning(
                "No anchors can be recomputed without the images. Name them with --dataset."
            )
        elif count := min(sample, len(cache)):
            rows = np.linspace(0, len(cache) - 1, count).astype(np.int64)
            backbone = network_of(cache, settings.weights).to(runtime.device)
            verdict.largest_anchor_error = check_anchors(cache, backbone, runtime, rows)
            verdict.anchors_recomputed = count
    except CacheError as error:
        verdict.error = error
    return verdict


def _check_files(cache: Cache, verdict: Verdict) -> None:
    with track("Checking", cache.manifest.size, "bytes") as advance:
        verdict.damaged = list(cache.wrong_checksums(advance))
    verdict.files, verdict.bytes = len(list(cache.manifest.entries())), cache.manifest.size
    cache.refuse_if_any(verdict.damaged)


def _check_source(cache: Cache, settings: SharedSettings, verdict: Verdict) -> None:
    listing = None
    if settings.dataset:
        listing = list_dataset(settings.dataset, settings.data_dir, use=Use.DEPLOY, quiet=True)
    verdict.changes = source_changes(cache, listing, rehash=True)
    if verdict.changes:
        verdict.source = "changed"
        raise stale(cache, verdict.changes, listing)
    verdict.source = "unchanged" if has_source(at_its_source(cache, listing)) else "gone"
    warn_if_dark(cache)
