"""Random reads in which every row is checked: damage is an error, never zeros."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featcache.errors import CacheError, damaged
from featcache.stores.shards import ShardRecord, inspect_shard, read_trailer, row_checksums
from featcache.stores.table import Rows, Store, Table


class TableReader:
    def __init__(
        self,
        folder: Path,
        store: Store,
        table: Table,
        records: Mapping[int, ShardRecord],
        build_command: str,
    ) -> None:
        self.table = table
        self._folder = folder
        self._store = store
        self._records = records
        self._build_command = build_command
        self._read = store.open(folder, table)
        self._checksums = np.zeros(table.rows, np.uint64)
        self._has_checksums = np.zeros(table.shard_count, bool)

    def read(self, rows: ArrayLike) -> NDArray[Any]:
        rows = np.asarray(rows, np.int64)
        if rows.ndim != 1 or not ((rows >= 0) & (rows < self.table.rows)).all():
            raise IndexError(f"Rows must be a list of numbers from 0 to {self.table.rows - 1}.")
        shards = np.unique(rows // self.table.shard_rows)
        try:
            for shard in shards[~self._has_checksums[shards]].tolist():
                self._load_checksums(shard)
            values = self._read(rows)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise self._damage(shards, str(error)) from error
        if row_checksums(self.table, rows.tolist(), values) != self._checksums[rows].tolist():
            raise self._damage(shards, "a row does not match its checksum")
        return values

    def _load_checksums(self, shard: int) -> None:
        span = self.table.span(shard)
        checksums, seal = read_trailer(self._folder / self._name(shard), len(span))
        if seal != self._records[shard].checksum:
            raise ValueError("a shard is not the one that the manifest lists")
        self._checksums[span.start : span.stop] = checksums
        self._has_checksums[shard] = True

    def _damage(self, suspects: Rows, symptom: str) -> CacheError:
        problems = [
            f"{self._name(shard)} is missing, damaged or from another build"
            for shard in suspects.tolist()
            if inspect_shard(self._folder / self._name(shard), self.table, shard)
            != self._records[shard]
        ]
        return damaged(
            self._folder, problems or [f"{self.table.name}: {symptom}"], self._build_command
        )

    def _name(self, shard: int) -> str:
        return self._store.shard_name(self.table, shard)
