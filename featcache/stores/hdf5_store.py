"""HDF5: a file a shard, and a virtual dataset that joins them for other programs."""

import functools
import io
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from featcache.stores.table import ReadRows, Rows, Table

# From this version on HDF5 checksums its own structures, so damage is an error and not a crash.
_FILE_VERSION = ("v110", "v110")


class Hdf5Store:
    def shard_name(self, table: Table, shard: int) -> str:
        return f"tables/{_source_name(table, shard)}"

    def encode(self, table: Table, values: NDArray[Any]) -> bytes:
        buffer = io.BytesIO()
        with h5py.File(buffer, "w", libver=_FILE_VERSION) as file:
            chunk = (1, *table.row_shape)
            file.create_dataset(table.name, data=values, chunks=chunk, fletcher32=True)
        return buffer.getvalue()

    def header_name(self, table: Table) -> str:
        return f"tables/{table.name}.h5"

    def header(self, table: Table) -> bytes:
        layout = h5py.VirtualLayout((table.rows, *table.row_shape), table.dtype)
        for shard in range(table.shard_count):
            span = table.span(shard)
            layout[span.start : span.stop] = h5py.VirtualSource(
                _source_name(table, shard), table.name, (len(span), *table.row_shape)
            )
        buffer = io.BytesIO()
        with h5py.File(buffer, "w", libver=_FILE_VERSION) as file:
            file.create_virtual_dataset(table.name, layout)
        return buffer.getvalue()

    def open(self, folder: Path, table: Table) -> ReadRows:
        """h5py says once where a shard's rows lie; plain reads then fetch them.

        A large cache has more shards than a process may keep open, and opening one with h5py
        costs far more than reading a row.
        """

        @functools.cache
        def locate(shard: int) -> tuple[str, NDArray[np.int64]]:
            path = folder / self.shard_name(table, shard)
            chunks: list[Any] = []
            with h5py.File(path, "r", locking=False) as file:
                file[table.name].id.chunk_iter(chunks.append)
            offsets = np.zeros(table.shard_rows, np.int64)
            for chunk in chunks:
                offsets[chunk.chunk_offset[0]] = chunk.byte_offset
            return str(path), offsets

        def read(rows: Rows) -> NDArray[Any]:
            values = np.zeros((len(rows), *table.row_shape), table.dtype)
            for row, value in zip(rows.tolist(), values, strict=True):
                shard, place = divmod(row, table.shard_rows)
                path, offsets = locate(shard)
                with io.FileIO(path) as file:
                    file.seek(offsets[place])
                    file.readinto(value.data)
            return values

        return read


def _source_name(table: Table, shard: int) -> str:
    return f"{table.name}/{shard:05}.h5"
