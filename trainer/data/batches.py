"""Training batches. Each follows from the seed and its step alone, so threads and resumption
cannot change it."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.anchors.interface import AnchorSource, Fetched
from featcache.datasets.index import Index
from featcache.device.runtime import upload
from featcache.device.transfer import ReadOnDevice, sent_ahead
from featcache.stores.table import Rows
from featcache.views.parameters import Seeds, draw_views, plain_views
from featcache.views.renderer import render, render_table, view_table
from trainer.methods.base import Anchored, Batch
from trainer.recipe import Recipe

Words = Callable[[Any], Seeds]  # so many of a step's random numbers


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
    views: Any  # as `_read_views` gives them
    labels: Tensor
    domains: Tensor
    rows: Tensor
    fetched: Fetched | None
    targets: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Batches:
    index: Index
    groups: list[Rows]
    pixels: ReadOnDevice | None  # None where the views are stored tokens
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
        fresh, anchored = self._render_views(read.views, read.fetched)
        sources = len(read.labels) // self.recipe.batch_size
        parts = (read.labels, read.domains, fresh, anchored, read.step - 1, sources, read.rows)
        return Batch(*parts) if read.targets is None else TaughtBatch(*parts, targets=read.targets)

    def read_plain(self, rows: Rows) -> Any:
        """The unaugmented images, for `plain_input`. Safe in any thread."""
        assert self.pixels is not None
        return self.pixels(rows)

    def plain_input(self, read: Any) -> Tensor:
        return render(read, plain_views(*read.shape[:2]), self.image_size)

    def _read(self, step: int) -> Unrendered:
        # Raw PCG64 output is one of the few streams that numpy promises to keep.
        words = np.random.PCG64([self.recipe.seed, step]).random_raw
        groups = self.groups
        if (count := self.recipe.domains_per_step) and count < len(groups):
            groups = [groups[number] for number in sorted(words(len(groups)).argsort()[:count])]
        rows = np.concatenate(
            [group[words(self.recipe.batch_size) % len(group)] for group in groups]
        )
        views, fetched = self._read_views(rows, words)
        taught = self.teacher.outputs(rows, words(len(rows))) if self.teacher else None
        labels = taught.labels if taught else self.index.labels[rows].astype(np.int64)
        return Unrendered(
            step,
            views,
            upload(labels, self.device),
            upload(self.index.domain_ids[rows].astype(np.int64), self.device),
            upload(rows.astype(np.int64), self.device),
            fetched,
            upload(taught.targets, self.device) if taught else None,
        )

    def _read_views(self, rows: Rows, words: Words) -> tuple[Any, Fetched | None]:
        """The canvases, with a table for each fresh view and then for the anchored one."""
        assert self.pixels is not None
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
        return (canvases, [view_table(view, self.device) for view in views]), fetched

    def _render_views(
        self, views: Any, fetched: Fetched | None
    ) -> tuple[list[Tensor], Anchored | None]:
        images = self._images(views)
        if not (self.anchors and fetched):
            return images, None
        return images[:-1], Anchored(images[-1], self.anchors.anchors(fetched, images[-1]))

    def _images(self, views: Any) -> list[Tensor]:
        canvases, tables = views
        return [self.render_table(canvases, table, self.image_size) for table in tables]


def seed_generators(seed: int, step: int, device: torch.device) -> None:
    # The CPU's generator keeps only 32 bits of a seed.
    mixed = (seed * 0x9E3779B1 + step) % 2**32
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)
