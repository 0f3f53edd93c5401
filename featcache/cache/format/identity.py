"""Everything that decides a cache's values, and the tables that follow from it."""

from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from featcache.backbones.description import Shapes
from featcache.hashing import digest
from featcache.stores.table import TableSpec
from featcache.text import counted
from featcache.views.parameters import Views

FORMAT_VERSION = 2  # the newest
_TABLE_VERSION = 1  # both formats lay tables out alike, so their caches can share them
SHARD_ROWS = 256

PIXELS = "pixels"
POOLED = "pooled"
PLAIN_EMBEDDINGS = "embeddings"
TABLE_PATTERN = r"pixels|pooled|embeddings|(sketches|embeddings)_\d+"


def sketches_name(view: int) -> str:
    return f"sketches_{view}"


def embeddings_name(view: int) -> str:
    return f"embeddings_{view}"


def views_each(views: int) -> str:
    """For a message."""
    return f"{counted(views, 'view')} each" if views else "the embedding of each"


@dataclass(frozen=True)
class Identity:
    """No path and no time, so that a cache can be moved; no store, as both hold the same."""

    images: str  # the index's fingerprint
    decoding: str
    canvas_size: int
    backbone: str
    weights: str  # their hash
    normalization: dict[str, list[float]]
    taps: list[str]
    image_size: int
    precision: str
    augment: str
    view_seed: int
    views: int
    probes: int
    flip: bool = True

    @property
    def format_version(self) -> int:
        """The oldest that can hold this cache, so that an earlier dccl reads whatever it can."""
        return 1 if self.views and self.flip else 2

    @property
    def hash(self) -> str:
        return digest([self.format_version, self.as_json()])

    @property
    def forward_pass(self) -> list[object]:
        """All that decides the outputs for a view of a canvas."""
        network = [self.backbone, self.weights, self.normalization, self.taps]
        return [network, self.image_size, self.precision]

    def as_json(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "flip" or not value}


class TableKind(NamedTuple):
    row_shape: tuple[int, ...]
    dtype: str = "float16"
    view: int | None = None  # None for the unaugmented image


def table_kinds(
    shapes: Shapes, canvas_size: int, views: int, probes: int, *, pixels: bool
) -> dict[str, TableKind]:
    channels = sum(shapes.taps.values())
    kinds = {PIXELS: TableKind((canvas_size, canvas_size, 3), "uint8")} if pixels else {}
    if views:
        kinds[POOLED] = TableKind((channels,))
    if not shapes.embedding_is_pooled:
        kinds[PLAIN_EMBEDDINGS] = TableKind((shapes.width,))
    for view in range(views):
        kinds[sketches_name(view)] = TableKind((channels, 1 + probes), view=view)
        if not shapes.embedding_is_pooled:
            kinds[embeddings_name(view)] = TableKind((shapes.width,), view=view)
    return kinds


def plan_tables(
    identity: Identity, shapes: Shapes, views: Views, *, pixels: bool
) -> dict[str, TableSpec]:
    """A cache's tables, for its views (K, images).

    A key covers only what its own table depends on, so that caches can share tables.
    """
    side = identity.canvas_size
    canvases = [_TABLE_VERSION, SHARD_ROWS, identity.images, identity.decoding, side]
    outputs = [canvases, *identity.forward_pass]
    by_view = [[outputs, xxhash.xxh3_128_hexdigest(view.tobytes())] for view in views]
    kinds = table_kinds(shapes, side, len(views), identity.probes, pixels=pixels)
    tables = {}
    for name, (row_shape, dtype, view) in kinds.items():
        inputs = canvases if name == PIXELS else outputs if view is None else by_view[view]
        key = digest([name, inputs, row_shape, dtype])
        tables[name] = TableSpec(name, key, views.shape[1], row_shape, dtype, SHARD_ROWS)
    return tables
