"""Rows that need no computing, because a cache of the dataset as it was before holds them.

A row follows from the network, the image's bytes and the view's parameters, so it is found by
those. A view is drawn from the image's path: a moved image keeps its pixels and its plain
embedding, and gets new views.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featcache.cache.build.plan import BuildPlan
from featcache.cache.build.reuse import ShardId
from featcache.cache.format.identity import PIXELS, Identity, table_kinds
from featcache.cache.freshness import source_changes
from featcache.cache.library import readable_manifests
from featcache.cache.reader import Cache
from featcache.errors import CacheError
from featcache.stores import STORES
from featcache.stores.reader import TableReader
from featcache.stores.shards import ShardRecord
from featcache.stores.table import Rows, TableSpec


@dataclass(frozen=True)
class RowSource:
    """Rows of another cache's table, and their places in one shard of ours."""

    folder: Path
    format: str
    table: TableSpec
    records: dict[int, ShardRecord]
    rows: Rows
    places: Rows

    def read(self) -> NDArray[Any]:
        """Each row is checked. Raises `CacheError` if one is damaged, or gone by now."""
        store = STORES[self.format]
        return TableReader(self.folder, store, self.table, self.records, "").read(self.rows)


def row_sources(plan: BuildPlan) -> dict[ShardId, list[RowSource]]:
    sources = defaultdict(list)
    identity, manifest = plan.manifest.identity, plan.manifest
    kinds = table_kinds(
        manifest.shapes,
        identity.canvas_size,
        identity.views,
        identity.probes,
        identity.token_shape,
        pixels=True,
    )
    neighbours = list(_of_other_images(plan))
    for name, table in manifest.tables.items():
        lacking, view = np.arange(table.rows), kinds[name].view
        for other in neighbours:
            if len(lacking) and _computes_alike(plan, other, name):
                with suppress(CacheError):  # its index or its views are damaged
                    found = _places_of(_keys(plan, view)[lacking], _keys(other, view))
                    ours, theirs = lacking[found >= 0], found[found >= 0]
                    for shard, source in _by_shard(other, name, ours, theirs, table.shard_rows):
                        sources[name, shard].append(source)
                    lacking = lacking[found < 0]
    return sources


def superseded(plan: BuildPlan) -> list[Path]:
    """The stale caches that were built as this one is, from the same place."""
    ours, stale = plan.manifest, []
    for other in _of_other_images(plan):
        is_alike = dataclasses.replace(other.identity, images=ours.identity.images) == ours.identity
        with suppress(CacheError):
            is_of_here = other.manifest.origin.source == ours.origin.source
            if is_alike and is_of_here and source_changes(other, plan.index, strict=True):
                stale.append(other.path)
    return stale


def _of_other_images(plan: BuildPlan) -> Iterator[Cache]:
    """Those of the same images share whole shards instead."""
    for folder, manifest in readable_manifests(plan.folder.parent).items():
        if manifest.finished and manifest.identity.images != plan.manifest.identity.images:
            yield Cache(folder, manifest)


def _computes_alike(plan: BuildPlan, other: Cache, name: str) -> bool:
    def inputs(identity: Identity) -> list[object]:
        canvas: list[object] = [identity.decoding, identity.canvas_size]
        return canvas if name == PIXELS else [*canvas, *identity.forward_pass(name)]

    theirs = other.manifest.tables.get(name)
    return (
        theirs is not None
        and theirs.row_shape == plan.manifest.tables[name].row_shape
        and inputs(other.identity) == inputs(plan.manifest.identity)
    )


def _keys(cache: BuildPlan | Cache, view: int | None) -> NDArray[np.bytes_]:
    """For each image, its content's hash and then that view's parameters."""
    columns = [cache.index.files["hash"]]
    if view is not None:
        columns.append(cache.views[view, :, None].view(np.uint8))
    keys = np.concatenate(columns, axis=1)
    return keys.view(f"S{keys.shape[1]}")[:, 0]


def _places_of(wanted: NDArray[np.bytes_], among: NDArray[np.bytes_]) -> Rows:
    """-1 for each that is not there."""
    order = among.argsort()
    places = order[np.searchsorted(among, wanted, sorter=order) % len(among)]
    return np.where(among[places] == wanted, places, -1)


def _by_shard(
    other: Cache, name: str, ours: Rows, theirs: Rows, shard_rows: int
) -> Iterator[tuple[int, RowSource]]:
    folder, manifest = other.path.resolve(), other.manifest
    table, records = manifest.tables[name], manifest.shards[name]
    shards, starts = np.unique(ours // shard_rows, return_index=True)
    pieces = (np.split(rows, starts)[1:] for rows in (ours % shard_rows, theirs))
    for shard, places, rows in zip(shards.tolist(), *pieces, strict=True):
        needed = {number: records[number] for number in set((rows // table.shard_rows).tolist())}
        yield shard, RowSource(folder, manifest.format, table, needed, rows, places)
