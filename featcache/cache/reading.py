"""A finished cache, open for reading. Nothing here writes, and nothing needs torch."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featcache.cache import identity as names
from featcache.cache.index_file import decode_index, decode_views
from featcache.cache.manifest import INDEX, VIEWS, Manifest, file_record, read_manifest
from featcache.datasets.index import Index
from featcache.errors import CacheError, damaged
from featcache.progress import Advance
from featcache.stores import STORES
from featcache.stores.reader import TableReader
from featcache.stores.shards import inspect_shard
from featcache.views.parameters import Views


class Cache:
    """Every byte that it hands out has been checked; what fails raises `CacheError`."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.identity = manifest.identity
        self._store = STORES[manifest.format]
        self._readers: dict[str, TableReader] = {}

    def __len__(self) -> int:
        return self.manifest.images

    @property
    def build_command(self) -> str:
        return self.manifest.build_command(self.path)

    @cached_property
    def index(self) -> Index:
        return decode_index(self._checked_file(INDEX), self.manifest)

    @cached_property
    def views(self) -> Views:
        """The stored views' parameters, (K, images)."""
        return decode_views(self._checked_file(VIEWS))

    def table(self, name: str) -> TableReader:
        if name not in self._readers:
            table, shards = self.manifest.tables[name], self.manifest.shards[name]
            self._checked_file(self._store.header_name(table))
            self._readers[name] = TableReader(
                self.path, self._store, table, dict(enumerate(shards)), self.build_command
            )
        return self._readers[name]

    def embeddings(self, rows: ArrayLike) -> NDArray[np.float16]:
        """The frozen network's embedding of each unaugmented image, (B, D)."""
        shapes = self.manifest.shapes
        if shapes.embedding_is_pooled:
            return self.table(names.POOLED).read(rows)[:, -shapes.width :]
        return self.table(names.PLAIN_EMBEDDINGS).read(rows)

    def sketches(self, rows: ArrayLike, views: ArrayLike) -> NDArray[np.float16]:
        """For each row, the sketch of the view with that number: (B, all taps' channels, 1 + M)."""
        return self._read_by_view(names.sketches_name, rows, views)

    def view_embeddings(self, rows: ArrayLike, views: ArrayLike) -> NDArray[np.float16]:
        """Only stored where the embedding is not the sketch's last pooled tap."""
        return self._read_by_view(names.embeddings_name, rows, views)

    def wrong_sizes(self) -> Iterator[str]:
        """The quick check: a line for each file that is missing, short or long."""
        sizes = {name: file.bytes for name, file in self.manifest.files.items()}
        for name, table in self.manifest.tables.items():
            for number, shard in enumerate(self.manifest.shards[name]):
                sizes[self._store.shard_name(table, number)] = shard.bytes
        for name, expected in sizes.items():
            try:
                size = (self.path / name).stat().st_size
            except FileNotFoundError:
                yield f"{name} is missing"
            else:
                if size != expected:
                    yield f"{name} has {size:,} bytes, not {expected:,}"

    def wrong_checksums(self, advance: Advance = lambda _: None) -> Iterator[str]:
        """The whole check: reads every file, and counts the bytes to `advance`."""
        for name, file in self.manifest.files.items():
            if self._file_if_sound(name) is None:
                yield f"{name} is missing or damaged"
            advance(file.bytes)
        for table in self.manifest.tables.values():
            for number, shard in enumerate(self.manifest.shards[table.name]):
                name = self._store.shard_name(table, number)
                if inspect_shard(self.path / name, table, number) != shard:
                    yield f"{name} is missing, damaged or from another build"
                advance(shard.bytes)

    def refuse_if_any(self, problems: Iterator[str]) -> None:
        if found := list(problems):
            raise damaged(self.path, found, self.build_command)

    def _read_by_view(
        self, table_name: Callable[[int], str], rows: ArrayLike, views: ArrayLike
    ) -> NDArray[Any]:
        rows, views = np.broadcast_arrays(rows, views)
        if not ((views >= 0) & (views < self.identity.views)).all():
            raise IndexError(f"This cache's views run from 0 to {self.identity.views - 1}.")
        first = self.manifest.tables[table_name(0)]
        values = np.empty((len(rows), *first.row_shape), first.dtype)
        for view in np.unique(views).tolist():
            values[views == view] = self.table(table_name(view)).read(rows[views == view])
        return values

    def _file_if_sound(self, name: str) -> bytes | None:
        path = self.path / name
        content = path.read_bytes() if path.is_file() else b""
        return content if file_record(content) == self.manifest.files[name] else None

    def _checked_file(self, name: str) -> bytes:
        content = self._file_if_sound(name)
        if content is None:
            raise damaged(self.path, [f"{name} is missing or damaged"], self.build_command)
        return content


def open_cache(path: str | Path) -> Cache:
    """Open a finished cache whose files are all there. Rows are checked as they are read."""
    path = Path(path)
    cache = Cache(path, read_manifest(path))
    if not cache.manifest.finished:
        raise CacheError(
            f"The cache {path} is unfinished. Its build is still running, or was stopped; "
            f"this goes on from there:\n  {cache.build_command}"
        )
    cache.refuse_if_any(cache.wrong_sizes())
    return cache
