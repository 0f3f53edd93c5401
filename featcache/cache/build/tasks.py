"""One task of a build: the missing shards of one span of images. It may run twice without harm."""

import dataclasses
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.backbones.backbone import Frozen, load_backbone
from featcache.cache.format import identity as names
from featcache.cache.format.identity import Identity
from featcache.cache.format.layout import MANIFEST
from featcache.cache.outputs import Outputs, downloaded, frozen_outputs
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
from featcache.stores.table import Table
from featcache.views.parameters import Views, plain_views

# A worker may run several tasks at once: they decode and write side by side, but share a network.
_network_lock = threading.Lock()
# cuDNN chooses its algorithms, and so its rounding, anew in each thread.
_gpu_thread = ThreadPoolExecutor(1, thread_name_prefix="gpu")


@dataclass(frozen=True)
class ShardTask:
    folder: Path
    format: str
    identity: Identity
    weights_file: Path | None
    device: str
    shard: int
    missing: dict[str, Table]
    stored_pixels: tuple[Table, ShardRecord] | None
    root: Path
    decoding: Decoding
    paths: list[str]
    hashes: NDArray[np.uint8]
    views: Views  # (K, images)

    @property
    def passes(self) -> list[tuple[Views, str, str]]:
        """The views still to compute, each with the names of its two tables."""
        plain = plain_views(len(self.paths), self.identity.canvas_size)
        every = [(plain, names.POOLED, names.PLAIN_EMBEDDINGS)]
        every += [
            (views, names.sketches_name(number), names.embeddings_name(number))
            for number, views in enumerate(self.views)
        ]
        return [one for one in every if self.missing.keys() & one[1:]]

    @property
    def work(self) -> int:
        """In views of one image; storing pixels alone counts as one."""
        return len(self.paths) * max(1, len(self.passes))


Finished = tuple[ShardTask, dict[str, ShardRecord]]


def run_task(task: ShardTask, advance: Advance = lambda _: None) -> dict[str, ShardRecord]:
    """Write the task's shards. Only their records travel back, never features."""
    if not (task.folder / MANIFEST).is_file():
        raise CacheError(
            f"A worker does not see {task.folder}. The cache folder, the images and the weights "
            "must be on a file system that all workers share, at the same paths."
        )
    records = _written_earlier(task)
    left = {name: table for name, table in task.missing.items() if name not in records}
    return records | (_write(dataclasses.replace(task, missing=left), advance) if left else {})


def _written_earlier(task: ShardTask) -> dict[str, ShardRecord]:
    """What a worker finished of this task before it died."""
    store = STORES[task.format]
    found = {
        name: inspect_shard(task.folder / store.shard_name(table, task.shard), table, task.shard)
        for name, table in task.missing.items()
    }
    return {name: record for name, record in found.items() if record}


def _write(task: ShardTask, advance: Advance) -> dict[str, ShardRecord]:
    records = {}

    def write(name: str, values: NDArray[np.generic]) -> None:
        if table := task.missing.get(name):
            records[name] = write_shard(task.folder, STORES[task.format], table, task.shard, values)

    canvases = _canvases(task)
    write(names.PIXELS, canvases)
    if not task.passes:
        advance(task.work)
        return records
    runtime = Runtime.choose(task.device, task.identity.precision)
    on_device = upload(canvases, runtime.device)
    for views, sketches_name, embeddings_name in task.passes:
        is_plain = sketches_name == names.POOLED
        probes = (0 if is_plain else task.identity.probes) if task.identity.taps else None
        sketches, embeddings = _outputs(task, runtime, on_device, views, probes, advance)
        write(sketches_name, (sketches[:, :, 0] if is_plain else sketches).numpy())
        write(embeddings_name, embeddings.numpy())
    return records


def _canvases(task: ShardTask) -> NDArray[np.uint8]:
    if task.stored_pixels:
        table, record = task.stored_pixels
        reader = TableReader(
            task.folder, STORES[task.format], table, {task.shard: record}, "dccl cache build"
        )
        return reader.read(table.span(task.shard))

    def decode(place: int) -> NDArray[np.uint8]:
        path = task.root / task.paths[place]
        if not is_reachable(path):
            raise DatasetError(
                f"{path} was there when the build began, and cannot be read now. Put it back, and "
                "run the same command again. On a cluster, every worker must see it at that path."
            )
        side = task.identity.canvas_size
        if (canvas := read_if_unchanged(path, task.hashes[place], side, task.decoding)) is None:
            raise DatasetError(
                f"{path} changed after it was indexed. Touch it, and run the same command again."
            )
        return canvas

    return np.stack(list(prefetched(decode, range(len(task.paths)), loader_threads())))


def _outputs(
    task: ShardTask,
    runtime: Runtime,
    canvases: Tensor,
    views: Views,
    probes: int | None,
    advance: Advance,
) -> Outputs:
    identity = task.identity
    size = runtime.inference_batch(identity.image_size)

    def compute() -> list[list[Tensor]]:
        pieces = []
        with _network_lock, runtime.tuned():
            frozen = frozen_network(
                identity.backbone, identity.image_size, task.weights_file, identity.weights, runtime
            )
            for start in range(0, len(views), size):
                count = min(size, len(views) - start)
                # Kernels round differently at other batch sizes. A short batch is filled up, so
                # that an image's anchors do not depend on how many others there are.
                rows = start + np.arange(size) % count
                batch = canvases[upload(rows, runtime.device)]
                outputs = frozen_outputs(frozen, batch, views[rows], probes)
                pieces.append([values[:count] for values in outputs])
                advance(count)
        return pieces

    pieces = _gpu_thread.submit(compute).result() if runtime.is_cuda else compute()
    return downloaded(Outputs(*map(torch.cat, zip(*pieces, strict=True))), identity.backbone)


@functools.lru_cache(maxsize=1)
def frozen_network(
    name: str, image_size: int, weights_file: Path | None, weights_hash: str, runtime: Runtime
) -> Frozen:
    """Loaded once in each worker."""
    backbone = load_backbone(name, image_size, weights_file)
    if backbone.pretrained_hash != weights_hash:
        raise CacheError(
            f"A worker found other weights for {name} than the build began with. "
            "Name one file that every machine sees with --weights."
        )
    return Frozen(backbone.to(runtime.device), runtime)
