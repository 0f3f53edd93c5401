"""Training batches. Each follows from the seed and its step alone, so threads and resumption
cannot change it."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from featcache.anchors.interface import AnchorSource, Fetched
from featcache.datasets.index import Index
from featcache.pixels import ReadCanvases
from featcache.prefetch import prefetched
from featcache.runtime import staged
from featcache.stores.table import Rows
from featcache.views.parameters import Views, draw_views
from featcache.views.rendering import render
from trainer.methods.base import Anchored, Batch
from trainer.recipe import Recipe


@dataclass(frozen=True)
class _HostBatch:
    canvases: Tensor
    labels: Tensor
    domains: Tensor
    fresh: list[Views]
    fetched: Fetched | None


@dataclass(frozen=True, kw_only=True)
class Batches:
    index: Index
    groups: list[Rows]
    pixels: ReadCanvases
    anchors: AnchorSource | None
    fresh_views: int
    recipe: Recipe
    image_size: int
    device: torch.device
    threads: int

    def stream(self, steps: Iterable[int]) -> Generator[Batch, None, None]:
        with closing(prefetched(self._read, steps, self.threads)) as ahead:
            yield from map(self._render, ahead)

    def _read(self, step: int) -> _HostBatch:
        # Raw PCG64 output is one of the few streams that numpy promises to keep.
        words = np.random.PCG64([self.recipe.seed, step]).random_raw
        rows = np.concatenate(
            [group[words(self.recipe.batch_size) % len(group)] for group in self.groups]
        )
        canvases = self.pixels(rows)
        fresh = [
            draw_views(
                words(len(rows)), self.index.files[rows], canvases.shape[1], self.recipe.augment
            )
            for _ in range(self.fresh_views)
        ]
        return _HostBatch(
            staged(canvases, self.device),
            staged(self.index.labels[rows].astype(np.int64), self.device),
            staged(self.index.domain_ids[rows].astype(np.int64), self.device),
            fresh,
            self.anchors.fetch(rows, words(len(rows))) if self.anchors else None,
        )

    def _render(self, host: _HostBatch) -> Batch:
        canvases, labels, domains = (
            tensor.to(self.device, non_blocking=True)
            for tensor in (host.canvases, host.labels, host.domains)
        )
        fresh = [render(canvases, views, self.image_size) for views in host.fresh]
        anchored = None
        if self.anchors and host.fetched:
            images = render(canvases, host.fetched.views, self.image_size)
            anchored = Anchored(images, self.anchors.anchors(host.fetched, images))
        return Batch(labels, domains, fresh, anchored)
