"""Embeddings to analyse: a cache's stored ones, which take no network, or a trained model's."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featcache.cache.format.layout import MANIFEST
from featcache.cache.freshness import source_changes
from featcache.cache.reader import Cache, open_cache
from featcache.datasets.index import Index
from featcache.errors import SettingsError
from featcache.stores.table import Rows
from trainer.data.splits import Split
from trainer.models.images import images_for, open_named_cache
from trainer.models.loader import load_model
from trainer.models.settings import UseSettings
from trainer.runs.folder import Record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Embedder:
    name: str
    index: Index
    embed: Callable[[Rows], NDArray[np.float32]]
    split: Split | None = None  # a run's, if these are its own images
    record: Record = field(default_factory=dict)  # a run's result, or a soup's
    unlabelled: str | None = None  # the name that its run took for no class


def open_embedder(path: Path, settings: UseSettings) -> Embedder:
    if (path / MANIFEST).is_file():
        if settings.cache and not settings.cache.samefile(path):
            raise SettingsError(f"{path} is a cache itself, so --cache has no effect. Drop it.")
        cache = open_named_cache(path, settings) if settings.dataset else _as_built(path)
        return Embedder(
            "pre-trained", cache.index, lambda rows: cache.embeddings(rows).astype(np.float32)
        )
    inside = sorted(path.glob(f"*/{MANIFEST}"))
    if inside:
        raise SettingsError(f"{path} holds caches. Name one of them, such as {inside[0].parent}.")
    model = load_model(path, settings)
    images = images_for(model, settings)

    def embed(rows: Rows) -> NDArray[np.float32]:
        return images.embeddings(model, rows).numpy()

    return Embedder(
        model.record["algorithm"], images.index, embed, images.split, model.record, model.unlabelled
    )


def _as_built(path: Path) -> Cache:
    """A stale cache still compares with the runs that it served."""
    cache = open_cache(path)
    if source_changes(cache):
        log.warning(f"The images in {cache.index.source} have changed since {path} was built.")
    return cache


def at_most(count: int, rows: Rows) -> Rows:
    """A sample that is the same for every embedder of one dataset."""
    return np.sort(np.random.RandomState(0).permutation(rows)[:count])
