"""A cache for a training loop of one's own: stored views, rendered, beside their anchors."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from featcache.anchors.cached import CachedAnchors
from featcache.anchors.interface import Anchors
from featcache.backbones.backbone import Backbone
from featcache.cache.freshness import check_anchors, network_of
from featcache.cache.outputs import dequantized
from featcache.cache.pixels import ReadCanvases, cache_pixels
from featcache.cache.request import CacheRequest
from featcache.cache.select import named_cache
from featcache.device.runtime import Runtime, upload
from featcache.settings import SharedSettings, nearest
from featcache.stores.reader import numbers_below
from featcache.stores.table import Rows
from featcache.views.parameters import plain_views
from featcache.views.renderer import render

_ANCHORS_RECOMPUTED = 4


@dataclass(frozen=True)
class Batch:
    images: Tensor  # float32 (B, 3, size, size), from 0 to 1
    labels: Tensor  # int64 (B,)
    domains: Tensor  # int64 (B,)
    anchors: Anchors  # what the frozen network gave for exactly these images


class CachedDataset:
    """Opens a cache, refusing with `CacheError` what `dccl train` would.

    `dataset` names the images' new place, if they have moved. Tensors arrive on `device`.
    """

    def __init__(
        self, path: str | Path, *, dataset: str | Path | None = None, device: str = "auto"
    ) -> None:
        path = Path(path)
        request = CacheRequest(
            dataset=None if dataset is None else str(dataset),
            data_dir=SharedSettings().data_dir,
            cache_dir=path.parent,
        )
        self._runtime = Runtime.choose(device)
        self.device = self._runtime.device
        self._cache = named_cache(path, request)
        self.views = self._cache.identity.views
        self.tune_last = self._cache.identity.tune_last
        if self.views and not self.tune_last:  # embeddings and tokens need no images
            self._pixels = cache_pixels(self._cache)
        self._anchors = CachedAnchors(self._cache, self.device) if self.views else None
        self._index = self._cache.index
        self.classes = self._index.classes
        self.domains = self._index.domains
        self.embedding_width = self._cache.manifest.shapes.width

    def __len__(self) -> int:
        return len(self._cache)

    def rows(self, domain: str) -> Rows:
        """The rows of a domain's images."""
        if domain not in self.domains:
            raise ValueError(f"There is no domain {domain!r}.{nearest(domain, self.domains)}")
        return np.flatnonzero(self._index.domain_ids == self.domains.index(domain))

    def batch(self, rows: ArrayLike, views: ArrayLike | None = None) -> Batch:
        """A stored view of each row: the one numbered in `views`, or one that torch draws."""
        self._cache.require_views()
        assert self._anchors is not None
        rows = numbers_below(len(self), rows, "Rows")
        if views is None:
            views = torch.randint(self.views, rows.shape, device="cpu").numpy()
        numbers = numbers_below(self.views, np.broadcast_to(views, rows.shape), "Views")
        fetched = self._anchors.fetch(rows, numbers.astype(np.uint64))
        images = render(self._canvases(rows), fetched.views, self._cache.identity.image_size)
        domains = upload(self._index.domain_ids[rows].astype(np.int64), self.device)
        return Batch(images, self._labels(rows), domains, self._anchors.anchors(fetched, images))

    def plain(self, rows: ArrayLike) -> tuple[Tensor, Tensor]:
        """The unaugmented images and their labels, for evaluation."""
        rows, identity = numbers_below(len(self), rows, "Rows"), self._cache.identity
        views = plain_views(len(rows), identity.canvas_size)
        return render(self._canvases(rows), views, identity.image_size), self._labels(rows)

    def embeddings(self, rows: ArrayLike) -> tuple[Tensor, Tensor]:
        """The frozen network's float32 embeddings of the unaugmented images, and their labels."""
        rows = numbers_below(len(self), rows, "Rows")
        return upload(self._cache.embeddings(rows), self.device).float(), self._labels(rows)

    def tokens(self, rows: ArrayLike, views: ArrayLike | None = None) -> tuple[Tensor, Tensor]:
        """The float32 input of the last blocks, of the plain images or of `views`, and labels."""
        rows = numbers_below(len(self), rows, "Rows")
        values, scales = (upload(part, self.device) for part in self._cache.tokens(rows, views))
        return dequantized(values, scales), self._labels(rows)

    def backbone(self, weights: str | Path | None = None) -> Backbone:
        """A new copy of the pre-trained network, shown to give the cache's anchors."""
        network = network_of(self._cache, Path(weights) if weights else None).to(self.device)
        rows = np.linspace(0, len(self) - 1, _ANCHORS_RECOMPUTED).astype(np.int64)
        check_anchors(self._cache, network, self._runtime, rows)
        return network

    @cached_property
    def _pixels(self) -> ReadCanvases:
        return cache_pixels(self._cache)

    def _canvases(self, rows: Rows) -> Tensor:
        if not len(rows):
            raise ValueError("A batch needs at least one row.")
        return upload(self._pixels(rows), self.device)

    def _labels(self, rows: Rows) -> Tensor:
        return upload(self._index.labels[rows].astype(np.int64), self.device)
