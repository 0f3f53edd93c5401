import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from featcache.errors import CacheError
from featcache.stores import STORES
from featcache.stores.reader import TableReader
from featcache.stores.shards import inspect_shard, write_shard
from featcache.stores.table import TableSpec

pytestmark = pytest.mark.parametrize("format_name", STORES)

tables = st.builds(
    TableSpec,
    name=st.just("pooled"),
    key=st.binary(min_size=32, max_size=32).map(bytes.hex),
    rows=st.integers(1, 12),
    row_shape=st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple),
    dtype=st.sampled_from(["uint8", "float16"]),
    shard_rows=st.integers(1, 6),
)
TABLE = TableSpec("pooled", "ab" * 32, 8, (6,), "float16", 4)


def any_bits(table, seed):
    """Every bit pattern, NaNs too. A third of the rows are zeros, which a store might leave out."""
    rng = np.random.default_rng(seed)
    bits = rng.integers(0, 256, (table.rows, table.row_bytes), np.uint8)
    bits[rng.random(table.rows) < 1 / 3] = 0
    return bits.view(table.dtype).reshape(table.rows, *table.row_shape)


@contextmanager
def written(store, table, values):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        records = {
            shard: write_shard(folder, store, table, shard, values[table.span(shard)])
            for shard in range(table.shard_count)
        }
        (folder / store.header_name(table)).write_bytes(store.header(table))
        yield folder, TableReader(folder, store, table, records, "the remedy")


@pytest.mark.slow
@given(tables, st.integers(0, 99), st.data())
def test_any_rows_come_back_bit_for_bit(format_name, table, seed, data):
    values = any_bits(table, seed)
    rows = data.draw(st.lists(st.integers(0, table.rows - 1), max_size=20))
    with written(STORES[format_name], table, values) as (folder, reader):
        assert reader.read(rows).shape == values[rows].shape
        assert reader.read(rows).tobytes() == values[rows].tobytes()
        if format_name == "zarr":
            whole = zarr.open_array(folder / "tables/pooled.zarr", mode="r")[:]
        else:
            with h5py.File(folder / "tables/pooled.h5") as file:
                whole = file["pooled"][:]
        assert whole.tobytes() == values.tobytes()


@pytest.mark.slow
@given(tables, st.integers(0, 99), st.booleans())
def test_no_flipped_bit_or_cut_changes_a_value_silently(format_name, table, seed, is_cut):
    store, values, rng = STORES[format_name], any_bits(table, seed), np.random.default_rng(seed)
    with written(store, table, values) as (folder, reader):
        shard = int(rng.integers(table.shard_count))
        path = folder / store.shard_name(table, shard)
        content = bytearray(path.read_bytes())
        place = rng.integers(len(content))
        content[place] ^= 1 << int(rng.integers(8))
        path.write_bytes(content[:place] if is_cut else content)
        assert inspect_shard(path, table, shard) is None
        try:
            assert reader.read(range(table.rows)).tobytes() == values.tobytes()
        except CacheError as error:
            assert path.name in str(error)  # noqa: PT017


@pytest.mark.parametrize("harm", ["swap", "empty", "delete"])
def test_a_shard_harmed_after_its_first_read_is_refused(format_name, harm):
    store = STORES[format_name]
    with written(store, TABLE, np.ones((8, 6), np.float16)) as (folder, reader):
        reader.read(range(8))
        first, second = (folder / store.shard_name(TABLE, shard) for shard in (0, 1))
        if harm == "swap":
            write_shard(folder, store, TABLE, 1, np.zeros((4, 6), np.float16))
            second.replace(first)
        elif harm == "empty":
            first.write_bytes(b"")
        else:
            first.unlink()
        with pytest.raises(CacheError, match=f"(?s){first.name} is missing, damaged.*the remedy"):
            reader.read([2])


@pytest.mark.parametrize("rows", [[8], [-1], [0.5], [True, False], [[0]], 3])
def test_what_is_no_list_of_rows_is_refused(format_name, rows):
    with (
        written(STORES[format_name], TABLE, any_bits(TABLE, 0)) as (_, reader),
        pytest.raises(IndexError, match="from 0 to 7"),
    ):
        reader.read(rows)


def test_writing_a_shard_does_not_list_its_thousands_of_neighbours(format_name, monkeypatch):
    listed = []
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or [])
    with written(STORES[format_name], TABLE, any_bits(TABLE, 0)) as (folder, _):
        assert not [path for path in listed if Path(path).is_relative_to(folder)]
