"""HDF5: a file a shard, and a virtual dataset that joins them for other programs."""

import io
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from featcache.stores.table import TableSpec

# From this version on HDF5 checksums its own structures, so damage is an error and not a crash.
_FILE_VERSION = ("v110", "v110")


class Hdf5Store:
    file_pattern = r"(/\d+)?\.h5"

    def shard_name(self, table: TableSpec, shard: int) -> str:
        return f"tables/{_source_name(table, shard)}"

    def encode(self, table: TableSpec, values: NDArray[Any]) -> bytes:
        buffer = io.BytesIO()
        with h5py.File(buffer, "w", libver=_FILE_VERSION) as file:
            chunk = (1, *table.row_shape)
            file.create_dataset(table.name, data=values, chunks=chunk, fletcher32=True)
        return buffer.getvalue()

    def header_name(self, table: TableSpec) -> str:
        return f"tables/{table.name}.h5"

    def header(self, table: TableSpec) -> bytes:
        layout = h5py.VirtualLayout((table.rows, *table.row_shape), table.dtype)
        layout.dcpl.set_obj_track_times(False)  # or every build would write another file
        for shard in range(table.shard_count):
            span = table.span(shard)
            layout[span.start : span.stop] = h5py.VirtualSource(
                _source_name(table, shard), table.name, (len(span), *table.row_shape)
            )
        buffer = io.BytesIO()
        with h5py.File(buffer, "w", libver=_FILE_VERSION) as file:
            file.create_virtual_dataset(table.name, layout)
        return buffer.getvalue()

    def row_offsets(self, path: Path, table: TableSpec, rows: int) -> NDArray[np.int64]:
        chunks: list[Any] = []
        with h5py.File(path, "r", locking=False) as file:
            file[table.name].id.chunk_iter(chunks.append)
        offsets = {chunk.chunk_offset[0]: chunk.byte_offset for chunk in chunks}
        return np.array([offsets[row] for row in range(rows)], np.int64)


def _source_name(table: TableSpec, shard: int) -> str:
    return f"{table.name}/{shard:05}.h5"
