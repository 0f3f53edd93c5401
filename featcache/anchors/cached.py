"""Stored anchors of replayed views. No network runs."""

import numpy as np
import torch
from torch import Tensor

from featcache.anchors.interface import Anchors, Fetched
from featcache.cache.reading import Cache
from featcache.runtime import staged
from featcache.stores.table import Rows
from featcache.views.parameters import Seeds


class CachedAnchors:
    def __init__(self, cache: Cache, device: torch.device) -> None:
        self.shapes = cache.manifest.shapes
        self._cache = cache
        self._views = cache.views
        self._device = device

    def fetch(self, rows: Rows, seeds: Seeds) -> Fetched:
        numbers = (seeds % len(self._views)).astype(np.int64)
        views = self._views[numbers, rows]
        arrays: dict[str, np.ndarray] = {
            "sketches": self._cache.sketches(rows, numbers),
            "seeds": views["sketch_seed"].astype(np.int64),
        }
        if not self.shapes.embedding_is_pooled:
            arrays["embedding"] = self._cache.view_embeddings(rows, numbers)
        return Fetched(views, {name: staged(array, self._device) for name, array in arrays.items()})

    def anchors(self, fetched: Fetched, images: Tensor) -> Anchors:
        stored = {
            name: tensor.to(images.device, non_blocking=True)
            for name, tensor in fetched.stored.items()
        }
        taps = stored["sketches"].float().split(list(self.shapes.taps.values()), dim=1)
        embedding = stored["embedding"].float() if "embedding" in stored else taps[-1][:, :, 0]
        return Anchors(embedding, taps, stored["seeds"])
