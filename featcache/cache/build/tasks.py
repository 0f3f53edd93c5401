"""One task of a build: the missing shards of one span of images. It may run twice without harm."""

import dataclasses
import functools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from featcache.cache.build.growth import RowSource
from featcache.cache.build.passes import PassRunner
from featcache.cache.format import identity as names
from featcache.cache.format.identity import Identity
from featcache.cache.format.layout import MANIFEST
from featcache.cache.pixels import is_reachable
from featcache.datasets.images import read_if_unchanged
from featcache.datasets.index import Decoding
from featcache.device.prefetch import loader_threads, prefetched
from featcache.device.runtime import Runtime, upload
from featcache.errors import CacheError, DatasetError
from featcache.progress import Advance
from featcache.stores import STORES
from featcache.stores.reader import TableReader
from featcache.stores.shards import ShardRecord, inspect_shard, write_shard
from featcache.stores.table import Rows, TableSpec
from featcache.views.parameters import Views, plain_views

# Where most rows are copied, the few others of so many views share their batches.
_VIEWS_TOGETHER = 4


class ViewPass(NamedTuple):
    """A view of each image, and its number: None for the unaugmented image."""

    views: Views
    number: int | None

    @property
    def tables(self) -> tuple[str, ...]:
        """In the order of `Outputs`."""
        number = self.number
        tokens = names.tokens_name(number), names.token_scales_name(number)
        if number is None:
            return names.POOLED, names.PLAIN_EMBEDDINGS, *tokens
        return names.sketches_name(number), names.embeddings_name(number), *tokens


@dataclass(frozen=True)
class ShardTask:
    folder: Path
    format: str
    identity: Identity
    weights_file: Path | None
    device: str
    shard: int
    missing: dict[str, TableSpec]
    stored_pixels: tuple[TableSpec, ShardRecord] | None
    sources: dict[str, list[RowSource]]  # by table, where other caches hold some of its rows
    root: Path
    decoding: Decoding
    paths: list[str]
    hashes: NDArray[np.uint8]
    views: Views  # (K, images)

    @property
    def passes(self) -> list[ViewPass]:
        """Those still to make."""
        plain = plain_views(len(self.paths), self.identity.canvas_size)
        every = [ViewPass(plain, None)]
        every += [ViewPass(views, number) for number, views in enumerate(self.views)]
        return [view_pass for view_pass in every if self.missing.keys() & view_pass.tables]

    @property
    def work(self) -> int:
        """In views of one image; storing pixels alone counts as one."""
        return len(self.paths) * max(1, len(self.passes))


@dataclass(frozen=True)
class TaskResult:
    records: dict[str, ShardRecord]
    images_computed: int  # that went through the network


Finished = tuple[ShardTask, TaskResult]


def run_task(task: ShardTask, advance: Advance = lambda _: None) -> TaskResult:
    """Write the task's shards. Only their records travel back, never features."""
    if not (task.folder / MANIFEST).is_file():
        raise CacheError(
            f"A worker does not see {task.folder}. The cache folder, the images and the weights "
            "must be on a file system that all workers share, at the same paths."
        )
    records = _written_earlier(task)
    left = {name: table for name, table in task.missing.items() if name not in records}
    written = _Writer(dataclasses.replace(task, missing=left), advance).run()
    return TaskResult(records | written.records, written.images_computed)


def _written_earlier(task: ShardTask) -> dict[str, ShardRecord]:
    """What a worker finished of this task before it died."""
    store = STORES[task.format]
    found = {
        name: inspect_shard(task.folder / store.shard_name(table, task.shard), table, task.shard)
        for name, table in task.missing.items()
    }
    return {name: record for name, record in found.items() if record}


class _Draft:
    """A shard's values, beginning with the rows that can be copied."""

    def __init__(self, task: ShardTask, name: str) -> None:
        table = task.missing[name]
        self.values: NDArray[Any] = np.empty((len(task.paths), *table.row_shape), table.dtype)
        self.lacks = np.ones(len(task.paths), bool)
        for source in task.sources.get(name, []):
            with suppress(CacheError):  # what fails its check is computed
                self.values[source.places] = source.read()
                self.lacks[source.places] = False


class _Writer:
    def __init__(self, task: ShardTask, advance: Advance) -> None:
        self._task = task
        self._advance = advance
        self._records: dict[str, ShardRecord] = {}
        self._computed: set[int] = set()
        self._pixels: NDArray[np.uint8] | None = None
        self._uploaded: tuple[Rows, Tensor] | None = None

    def run(self) -> TaskResult:
        task, passes = self._task, self._task.passes
        if names.PIXELS in task.missing:
            draft = _Draft(task, names.PIXELS)
            for place, canvas in _decoded(task, np.flatnonzero(draft.lacks)):
                draft.values[place] = canvas
            self._write(names.PIXELS, draft.values)
            self._pixels = draft.values
        if not passes:
            self._advance(task.work)
        elif passes[0].number is None:
            self._make([passes.pop(0)], probes=0)
        together = _VIEWS_TOGETHER if task.sources else 1
        for start in range(0, len(passes), together):
            self._make(passes[start : start + together], task.identity.probes)
        return TaskResult(self._records, len(self._computed))

    @functools.cached_property
    def _network(self) -> PassRunner:
        task = self._task
        runtime = Runtime.choose(task.device, task.identity.precision)
        return PassRunner(task.identity, task.weights_file, runtime, self._advance)

    def _make(self, passes: list[ViewPass], probes: int) -> None:
        task = self._task
        tables = [
            [name for name in view_pass.tables if name in task.missing] for view_pass in passes
        ]
        drafts = {name: _Draft(task, name) for of_pass in tables for name in of_pass}
        lacks = np.array(
            [np.any([drafts[name].lacks for name in of_pass], axis=0) for of_pass in tables]
        )
        self._advance(int((~lacks).sum()))
        if lacks.any():
            numbers, places = lacks.nonzero()
            needed, among_needed = np.unique(places, return_inverse=True)
            views = np.stack([view_pass.views for view_pass in passes])[numbers, places]
            outputs = self._network.outputs(self._canvases(needed), among_needed, views, probes)
            self._computed.update(needed.tolist())
            for number, view_pass in enumerate(passes):
                for name, values in zip(view_pass.tables, outputs, strict=True):
                    if draft := drafts.get(name):
                        rows = values.numpy()[numbers == number]
                        draft.values[lacks[number]] = rows.reshape(-1, *draft.values.shape[1:])
        for name, draft in drafts.items():
            self._write(name, draft.values)

    def _canvases(self, places: Rows) -> Tensor:
        """On the device. Passes mostly want the same ones, which then travel once."""
        if self._uploaded is None or not np.array_equal(self._uploaded[0], places):
            self._uploaded = places, upload(self._read(places), self._network.runtime.device)
        return self._uploaded[1]

    def _read(self, places: Rows) -> NDArray[np.uint8]:
        task = self._task
        if self._pixels is not None:
            return self._pixels if len(places) == len(task.paths) else self._pixels[places]
        if task.stored_pixels is None:
            return np.stack([canvas for _, canvas in _decoded(task, places)])
        table, record = task.stored_pixels
        reader = TableReader(
            task.folder, STORES[task.format], table, {task.shard: record}, "dccl cache build"
        )
        return reader.read(table.span(task.shard).start + places)

    def _write(self, name: str, values: NDArray[Any]) -> None:
        task = self._task
        store, table = STORES[task.format], task.missing[name]
        self._records[name] = write_shard(task.folder, store, table, task.shard, values)


def _decoded(task: ShardTask, places: Rows) -> list[tuple[int, NDArray[np.uint8]]]:
    def decode(place: int) -> tuple[int, NDArray[np.uint8]]:
        path = task.root / task.paths[place]
        if not is_reachable(path):
            raise DatasetError(
                f"{path} was there when the build began, and cannot be read now. Put it back, and "
                "run the same command again. On a cluster, every worker must see it at that path."
            )
        side = task.identity.canvas_size
        if (canvas := read_if_unchanged(path, task.hashes[place], side, task.decoding)) is None:
            raise DatasetError(f"{path} changed after it was indexed. Run the same command again.")
        return place, canvas

    return list(prefetched(decode, places.tolist(), loader_threads()))
