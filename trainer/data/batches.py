"""Training batches. Each follows from the seed and its step alone, so threads and resumption
cannot change it."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.anchors.interface import AnchorSource, Fetched
from featcache.datasets.index import Index
from featcache.device.runtime import upload
from featcache.device.transfer import ReadOnDevice, sent_ahead
from featcache.stores.table import Rows
from featcache.views.parameters import Seeds, draw_views
from featcache.views.renderer import render_table, view_table
from trainer.methods.base import Anchored, Batch
from trainer.recipe import Recipe


class TeacherOutputs(NamedTuple):
    labels: NDArray[np.int64]  # the true ones where they may be read, else a probe's
    targets: NDArray[np.float32]  # the teacher's embeddings, standardised


class TeacherSource(Protocol):
    def outputs(self, rows: Rows, seeds: Seeds) -> TeacherOutputs: ...


@dataclass(frozen=True, kw_only=True)
class TaughtBatch(Batch):
    targets: Tensor  # (B, the teacher's width)


class Unrendered(NamedTuple):
    step: int  # from 1
    canvases: Tensor
    labels: Tensor
    domains: Tensor
    rows: Tensor
    tables: list[Tensor]  # of the fresh views, then of the anchored one
    fetched: Fetched | None
    targets: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Batches:
    index: Index
    groups: list[Rows]
    pixels: ReadOnDevice
    anchors: AnchorSource | None
    fresh_views: int
    recipe: Recipe
    image_size: int
    device: torch.device
    threads: int
    teacher: TeacherSource | None = None
    render_table: Callable[[Tensor, Tensor, int], Tensor] = render_table  # or that, compiled

    def stream(self, steps: Iterable[int]) -> Generator[Batch, None, None]:
        with closing(self.read_ahead(steps)) as ahead:
            yield from map(self.render, ahead)

    def read_ahead(self, steps: Iterable[int]) -> Generator[Unrendered, None, None]:
        return sent_ahead(self._read, steps, self.threads, self.device)

    def render(self, read: Unrendered) -> Batch:
        fresh = [self.render_table(read.canvases, table, self.image_size) for table in read.tables]
        anchored = None
        if self.anchors and read.fetched:
            images = fresh.pop()
            anchored = Anchored(images, self.anchors.anchors(read.fetched, images))
        sources = len(read.labels) // self.recipe.batch_size
        parts = (read.labels, read.domains, fresh, anchored, read.step - 1, sources, read.rows)
        return Batch(*parts) if read.targets is None else TaughtBatch(*parts, targets=read.targets)

    def _read(self, step: int) -> Unrendered:
        # Raw PCG64 output is one of the few streams that numpy promises to keep.
        words = np.random.PCG64([self.recipe.seed, step]).random_raw
        groups = self.groups
        if (count := self.recipe.domains_per_step) and count < len(groups):
            groups = [groups[number] for number in sorted(words(len(groups)).argsort()[:count])]
        rows = np.concatenate(
            [group[words(self.recipe.batch_size) % len(group)] for group in groups]
        )
        canvases = self.pixels(rows)
        views = [
            draw_views(
                words(len(rows)),
                self.index.files[rows],
                canvases.shape[1],
                self.recipe.augment,
                self.recipe.flip,
            )
            for _ in range(self.fresh_views)
        ]
        fetched = self.anchors.fetch(rows, words(len(rows))) if self.anchors else None
        if fetched:
            views.append(fetched.views)
        taught = self.teacher.outputs(rows, words(len(rows))) if self.teacher else None
        labels = taught.labels if taught else self.index.labels[rows].astype(np.int64)
        return Unrendered(
            step,
            canvases,
            upload(labels, self.device),
            upload(self.index.domain_ids[rows].astype(np.int64), self.device),
            upload(rows.astype(np.int64), self.device),
            [view_table(view, self.device) for view in views],
            fetched,
            upload(taught.targets, self.device) if taught else None,
        )


def seed_generators(seed: int, step: int, device: torch.device) -> None:
    # The CPU's generator keeps only 32 bits of a seed.
    mixed = (seed * 0x9E3779B1 + step) % 2**32
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)
