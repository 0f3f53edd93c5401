"""Stored anchors of replayed views. No network runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.anchors.interface import Anchors, Fetched
from featcache.cache.reader import Cache
from featcache.device.runtime import upload
from featcache.device.transfer import ReadOnDevice, TablePlacement
from featcache.stores.table import Rows
from featcache.views.parameters import Seeds


class CachedAnchors:
    def __init__(
        self, cache: Cache, device: torch.device, placement: TablePlacement | None = None
    ) -> None:
        cache.require_views()
        self.shapes = cache.manifest.shapes
        self._views = cache.views
        self._device = device

        def of_all_views(name: str, read: Callable[[Rows, Rows], NDArray[Any]]) -> ReadOnDevice:
            tables = placement or TablePlacement(device)
            return tables.table_of_views(name, read, len(cache), len(cache.views))

        self._tables = {"sketches": of_all_views("sketches", cache.sketches)}
        if not self.shapes.embedding_is_pooled:
            self._tables["embeddings"] = of_all_views("embeddings", cache.view_embeddings)

    def fetch(self, rows: Rows, seeds: Seeds) -> Fetched:
        numbers = (seeds % len(self._views)).astype(np.int64)
        views, places = self._views[numbers, rows], len(self._views) * rows + numbers
        stored = {name: read(places) for name, read in self._tables.items()}
        stored["seeds"] = upload(views["sketch_seed"].astype(np.int64), self._device)
        return Fetched(views, stored)

    def anchors(self, fetched: Fetched, images: Tensor) -> Anchors:
        stored = fetched.stored
        taps = stored["sketches"].float().split(list(self.shapes.taps.values()), dim=1)
        embedding = stored["embeddings"].float() if "embeddings" in stored else taps[-1][:, :, 0]
        return Anchors(embedding, taps, stored["seeds"])
