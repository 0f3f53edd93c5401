"""Shard files that vouch for themselves.

After the format's own bytes comes a trailer: a checksum for each row, then a seal over the whole
file. Both are keyed by the table and the place in it, so they also expose an intact shard of
another build or another place, which the formats' own checksums pass. A killed build needs no
records to tell which shards it finished.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from featcache.durable import replacing
from featcache.stores.table import Store, TableSpec

_SEAL_BYTES = 16
_ROW_CHECKSUM = np.dtype("<u8")
_READ_BYTES = 2**20


@dataclass(frozen=True)
class ShardRecord:
    """What a manifest says of a shard. The checksum is its seal."""

    rows: int
    bytes: int
    checksum: str


def write_shard(
    folder: Path, store: Store, table: TableSpec, shard: int, values: NDArray[Any]
) -> ShardRecord:
    span = table.span(shard)
    if values.shape != (len(span), *table.row_shape) or values.dtype != table.dtype:
        raise ValueError(f"{values.dtype} {values.shape} is not shard {shard} of {table}")
    values = np.ascontiguousarray(values)
    checksums = np.array(row_checksums(table, list(span), values), _ROW_CHECKSUM)
    seal = _new_seal(table, shard)
    path = folder / store.shard_name(table, shard)
    with replacing(path, tidy=False) as partial, partial.open("wb") as file:
        for piece in (store.encode(table, values), checksums.tobytes()):
            seal.update(piece)
            file.write(piece)
        file.write(seal.digest())
        return ShardRecord(len(span), file.tell(), seal.hexdigest())


def inspect_shard(path: Path, table: TableSpec, shard: int) -> ShardRecord | None:
    """Read a whole file; its record if it is that shard of that table, else None."""
    try:
        with path.open("rb") as file:
            return inspect_content(file, table, shard)
    except OSError:
        return None


def inspect_content(file: BinaryIO, table: TableSpec, shard: int) -> ShardRecord | None:
    seal = _new_seal(table, shard)
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    for left in range(size - _SEAL_BYTES, 0, -_READ_BYTES):
        seal.update(file.read(min(left, _READ_BYTES)))
    is_intact = file.read() == seal.digest()
    return ShardRecord(len(table.span(shard)), size, seal.hexdigest()) if is_intact else None


def read_trailer(path: Path, rows: int) -> tuple[NDArray[np.uint64], str]:
    """The rows' checksums and the seal, as the file states them."""
    with path.open("rb") as file:
        file.seek(-rows * _ROW_CHECKSUM.itemsize - _SEAL_BYTES, os.SEEK_END)
        trailer = file.read()
    return np.frombuffer(trailer, _ROW_CHECKSUM, rows), trailer[-_SEAL_BYTES:].hex()


def row_checksums(table: TableSpec, rows: list[int], values: Iterable[Any]) -> list[int]:
    base = int(table.key[:15], 16)
    return [
        xxhash.xxh3_64_intdigest(value, base + row) for row, value in zip(rows, values, strict=True)
    ]


def _new_seal(table: TableSpec, shard: int) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(f"{table.key}/{shard}/".encode())
