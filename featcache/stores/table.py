"""A table's description, and what a file format must do to hold one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
ReadRows = Callable[[Rows], NDArray[Any]]


@dataclass(frozen=True)
class Table:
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
    """A file format. It only encodes and decodes; `shards` and `reader` do all the checking."""

    def shard_name(self, table: Table, shard: int) -> str:
        """The shard's path within a cache."""

    def encode(self, table: Table, values: NDArray[Any]) -> bytes:
        """A shard file that stays valid with more bytes after it."""

    def header_name(self, table: Table) -> str:
        """The path of the file by which the format's own library opens the whole table."""

    def header(self, table: Table) -> bytes:
        """That file."""

    def open(self, folder: Path, table: Table) -> ReadRows:
        """A thread-safe function that reads rows in any order."""
