"""A finished cache, open for reading. Nothing here writes, and nothing needs torch."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featcache.cache.format import identity as names
from featcache.cache.format.index_file import decode_index, decode_views
from featcache.cache.format.layout import INDEX, VIEWS
from featcache.cache.format.manifest import Manifest, ManifestEntry, file_record, read_manifest
from featcache.datasets.index import Index
from featcache.errors import CacheError, damaged
from featcache.progress import Advance
from featcache.stores import STORES
from featcache.stores.reader import TableReader, numbers_below
from featcache.views.parameters import Views


class Tokens(NamedTuple):
    """The input of the network's last blocks. A token is its values times its scale."""

    values: NDArray[np.int8]  # (B, positions, C)
    scales: NDArray[np.float32]  # (B, positions)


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

    def require_views(self) -> None:
        if not self.identity.views:
            raise CacheError(
                f"The cache {self.path} was made with --views 0, so it holds each plain image's "
                "embedding and no anchors. Build one without that flag."
            )

    def table(self, name: str) -> TableReader:
        if name not in self._readers:
            table, shards = self.manifest.tables[name], self.manifest.shards[name]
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
        """Each row's sketch of the view with that number: (B, all layers' channels, 1 + M)."""
        return self._read_by_view(names.sketches_name, rows, views)

    def view_embeddings(self, rows: ArrayLike, views: ArrayLike) -> NDArray[np.float16]:
        """Only stored where the embedding is not the sketch's last pooled layer."""
        return self._read_by_view(names.embeddings_name, rows, views)

    def tokens(self, rows: ArrayLike, views: ArrayLike | None = None) -> Tokens:
        """Of each row's view with that number, or of the unaugmented images."""
        return Tokens(self.token_values(rows, views), self.token_scales(rows, views))

    def token_values(self, rows: ArrayLike, views: ArrayLike | None = None) -> NDArray[np.int8]:
        return self._read_tokens(names.tokens_name, rows, views)

    def token_scales(self, rows: ArrayLike, views: ArrayLike | None = None) -> NDArray[np.float32]:
        return self._read_tokens(names.token_scales_name, rows, views)

    def wrong_sizes(self) -> Iterator[str]:
        """The quick check: a line for each file that is missing, short or long."""
        for entry in self.manifest.entries():
            try:
                size = (self.path / entry.name).stat().st_size
            except FileNotFoundError:
                yield f"{entry.name} is missing"
            else:
                if size != entry.record.bytes:
                    yield f"{entry.name} has {size:,} bytes, not {entry.record.bytes:,}"

    def wrong_checksums(self, advance: Advance = lambda _: None) -> Iterator[str]:
        """The whole check: reads every file, and counts the bytes to `advance`."""
        for entry in self.manifest.entries():
            if not self._holds(entry):
                yield f"{entry.name} is missing, damaged or from another build"
            advance(entry.record.bytes)

    def refuse_if_any(self, problems: Iterable[str]) -> None:
        if found := list(problems):
            raise damaged(self.path, found, self.build_command)

    def _read_tokens(
        self, table_name: Callable[[int | None], str], rows: ArrayLike, views: ArrayLike | None
    ) -> NDArray[Any]:
        if not self.identity.tune_last:
            raise CacheError(
                f"The cache {self.path} holds no tokens. Build one with --tune-last N."
            )
        if views is None:
            return self.table(table_name(None)).read(rows)
        return self._read_by_view(table_name, rows, views)

    def _read_by_view(
        self, table_name: Callable[[int], str], rows: ArrayLike, views: ArrayLike
    ) -> NDArray[Any]:
        self.require_views()
        rows = numbers_below(len(self), rows, "Rows")
        views = numbers_below(self.identity.views, np.broadcast_to(views, rows.shape), "Views")
        first = self.manifest.tables[table_name(0)]
        values = np.empty((len(rows), *first.row_shape), first.dtype)
        for view in set(views.tolist()):
            places = np.flatnonzero(views == view).tolist()
            self.table(table_name(view)).read_into(rows[places], [values[at] for at in places])
        return values

    def _holds(self, entry: ManifestEntry) -> bool:
        try:
            with (self.path / entry.name).open("rb") as file:
                return entry.matches(file)
        except FileNotFoundError:
            return False

    def _checked_file(self, name: str) -> bytes:
        path = self.path / name
        content = path.read_bytes() if path.is_file() else b""
        if file_record(content) != self.manifest.files[name]:
            raise damaged(self.path, [f"{name} is missing or damaged"], self.build_command)
        return content


def open_cache(path: str | Path) -> Cache:
    """Open a finished cache whose files are all there. Rows are checked as they are read."""
    path = Path(path)
    cache = finished_cache(path, read_manifest(path))
    cache.refuse_if_any(cache.wrong_sizes())
    return cache


def finished_cache(path: Path, manifest: Manifest) -> Cache:
    if not manifest.finished:
        raise CacheError(
            f"The cache {path} is unfinished: its build or copy is still running, or was stopped. "
            f"Copy it again, or resume its build:\n  {manifest.build_command(path)}"
        )
    return Cache(path, manifest)
