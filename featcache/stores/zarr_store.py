"""Sharded zarr v3, a chunk a row. tensorstore encodes it, many times faster than zarr does."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
from numpy.typing import NDArray

from featcache.stores.table import TableSpec

_CHECKED_BYTES = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


class ZarrStore:
    file_pattern = r"\.zarr/(zarr\.json|c(\.\d+)+)"

    def shard_name(self, table: TableSpec, shard: int) -> str:
        return f"{_array_folder(table)}/{_chunk_key(table, shard)}"

    def encode(self, table: TableSpec, values: NDArray[Any]) -> bytes:
        spec = {
            "driver": "zarr3",
            "kvstore": "memory://",
            "metadata": _array_metadata(table, len(values)),
            "store_data_equal_to_fill_value": True,
        }
        array: Any = tensorstore.open(spec, create=True).result()
        array.write(values).result()
        return bytes(array.kvstore.read(_chunk_key(table, 0)).result().value)

    def header_name(self, table: TableSpec) -> str:
        return f"{_array_folder(table)}/zarr.json"

    def header(self, table: TableSpec) -> bytes:
        return json.dumps(_array_metadata(table, table.rows), indent=1).encode()

    def row_offsets(self, path: Path, table: TableSpec, rows: int) -> NDArray[np.int64]:
        # A shard opens with its index: an offset and a length for each chunk.
        return np.fromfile(path, "<i8", 2 * rows).reshape(rows, 2)[:, 0]


def _array_folder(table: TableSpec) -> str:
    return f"tables/{table.name}.zarr"


def _chunk_key(table: TableSpec, shard: int) -> str:
    return f"c.{shard}" + ".0" * len(table.row_shape)


def _array_metadata(table: TableSpec, rows: int) -> dict[str, Any]:
    sharding = {
        "chunk_shape": [1, *table.row_shape],
        "codecs": _CHECKED_BYTES,
        "index_codecs": _CHECKED_BYTES,
        "index_location": "start",  # which leaves the file's end free for the seal
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *table.row_shape],
        "data_type": table.dtype,
        "fill_value": 0,
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [table.shard_rows, *table.row_shape]},
        },
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
