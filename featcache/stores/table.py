"""A table's description, and what a file format must do to hold one."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class TableSpec:
    """One row for each image. Two tables with one `key` hold the same values."""

    name: str
    key: str
    rows: int
    row_shape: tuple[int, ...]
    dtype: str
    shard_rows: int

    @property
    def shard_count(self) -> int:
        return math.ceil(self.rows / self.shard_rows)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * np.dtype(self.dtype).itemsize

    def span(self, shard: int) -> range:
        return range(shard * self.shard_rows, min((shard + 1) * self.shard_rows, self.rows))


class Store(Protocol):
    """A file format. It only lays rows out; `shards` and `reader` do all the checking."""

    file_pattern: str
    """Matches what follows `tables/<table name>` in the path of each of its files."""

    def shard_name(self, table: TableSpec, shard: int) -> str:
        """The shard's path within a cache."""

    def encode(self, table: TableSpec, values: NDArray[Any]) -> bytes:
        """A shard file that holds each row's own bytes, and stays valid with more after it."""

    def header_name(self, table: TableSpec) -> str:
        """The path of the file by which the format's own library opens the whole table."""

    def header(self, table: TableSpec) -> bytes:
        """That file."""

    def row_offsets(self, path: Path, table: TableSpec, rows: int) -> NDArray[np.int64]:
        """The byte at which each row starts, in a shard file of that many rows."""
