"""Random reads in which every row is checked: damage is an error, never zeros.

A store says once where a shard's rows lie, and plain reads then fetch them. That is several times
faster than either format's library, keeps no file open, and is safe in threads and after a fork.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featcache.errors import CacheError, damaged
from featcache.stores.shards import ShardRecord, inspect_shard, read_trailer, row_checksums
from featcache.stores.table import Rows, Store, TableSpec


class TableReader:
    def __init__(
        self,
        folder: Path,
        store: Store,
        table: TableSpec,
        records: Mapping[int, ShardRecord],
        build_command: str,
    ) -> None:
        self.table = table
        self._folder = folder
        self._root = folder.absolute()
        self._store = store
        self._records = records
        self._build_command = build_command
        self._offsets = np.zeros(table.rows, np.int64)
        self._checksums = np.zeros(table.rows, np.uint64)
        self._paths: dict[int, bytes] = {}  # of the shards whose offsets and checksums are known

    def read(self, rows: ArrayLike) -> NDArray[Any]:
        rows = numbers_below(self.table.rows, rows, "Rows")
        values = np.empty((len(rows), *self.table.row_shape), self.table.dtype)
        self.read_into(rows, list(values))
        return values

    def read_into(self, rows: Rows, values: Sequence[NDArray[Any]]) -> None:
        """Fill each of `values` with its row, which spares a copy when tables share a batch."""
        shards = (rows // self.table.shard_rows).tolist()
        try:
            for shard in set(shards).difference(self._paths):
                self._locate(shard)
            self._fetch(rows, shards, values)
        except (OSError, OverflowError, ValueError, KeyError, RuntimeError) as error:
            raise self._damage(shards, str(error)) from error
        if row_checksums(self.table, rows.tolist(), values) != self._checksums[rows].tolist():
            raise self._damage(shards, "a row does not match its checksum")

    def _locate(self, shard: int) -> None:
        span, path = self.table.span(shard), self._root / self._name(shard)
        checksums, seal = read_trailer(path, len(span))
        if seal != self._records[shard].checksum:
            raise ValueError("a shard is not the one that the manifest lists")
        self._checksums[span.start : span.stop] = checksums
        self._offsets[span.start : span.stop] = self._store.row_offsets(path, self.table, len(span))
        self._paths[shard] = bytes(path)

    def _fetch(self, rows: Rows, shards: list[int], values: Sequence[Any]) -> None:
        for shard, offset, value in zip(shards, self._offsets[rows].tolist(), values, strict=True):
            descriptor = os.open(self._paths[shard], os.O_RDONLY)
            try:
                if os.preadv(descriptor, [value], offset) < value.nbytes:
                    raise ValueError("a shard ends within a row")
            finally:
                os.close(descriptor)

    def _damage(self, suspects: list[int], symptom: str) -> CacheError:
        problems = [
            f"{self._name(shard)} is missing, damaged or from another build"
            for shard in sorted(set(suspects))
            if inspect_shard(self._root / self._name(shard), self.table, shard)
            != self._records[shard]
        ]
        return damaged(
            self._folder, problems or [f"{self.table.name}: {symptom}"], self._build_command
        )

    def _name(self, shard: int) -> str:
        return self._store.shard_name(self.table, shard)


def numbers_below(limit: int, values: ArrayLike, what: str) -> Rows:
    """Refuses masks and fractions too, which a cast would turn into other numbers."""
    numbers = np.asarray(values)
    is_valid = numbers.ndim == 1 and (
        not numbers.size
        or (numbers.dtype.kind in "iu" and numbers.min() >= 0 and numbers.max() < limit)
    )
    if not is_valid:
        raise IndexError(f"{what} must be a list of whole numbers from 0 to {limit - 1}.")
    return numbers.astype(np.int64, copy=False)
