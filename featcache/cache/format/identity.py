"""Everything that decides a cache's values, and the tables that follow from it."""

from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from featcache.backbones.description import Shapes
from featcache.hashing import digest
from featcache.stores.table import TableSpec
from featcache.text import counted
from featcache.views.parameters import Views

FORMAT_VERSION = 3  # the newest
_TABLE_VERSION = 1  # all versions lay tables out alike, so their caches can share them
SHARD_ROWS = 256

PIXELS = "pixels"
POOLED = "pooled"
PLAIN_EMBEDDINGS = "embeddings"
TOKENS = "tokens"
TOKEN_SCALES = "token_scales"
TABLE_PATTERN = r"pixels|pooled|sketches_\d+|(embeddings|tokens|token_scales)(_\d+)?"
TABLE_DTYPES = ("uint8", "float16", "int8", "float32")


def sketches_name(view: int) -> str:
    return f"sketches_{view}"


def embeddings_name(view: int) -> str:
    return f"embeddings_{view}"


def tokens_name(view: int | None) -> str:
    return TOKENS if view is None else f"{TOKENS}_{view}"


def token_scales_name(view: int | None) -> str:
    return TOKEN_SCALES if view is None else f"{TOKEN_SCALES}_{view}"


def views_each(views: int, tune_last: int | None) -> str:
    """For a message."""
    if tune_last:
        return f"{views_each(views, None)} and the tokens for --tune-last {tune_last}"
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
    # Only in a cache of tokens:
    tune_last: int | None = None
    cut: str | None = None  # the first of those blocks, whose input is stored
    token_shape: list[int] | None = None  # of that input: positions and channels

    @property
    def format_version(self) -> int:
        """The oldest that can hold this cache, so that an earlier dccl reads whatever it can."""
        if self.tune_last:
            return 3
        return 1 if self.views and self.flip else 2

    @property
    def hash(self) -> str:
        return digest([self.format_version, self.as_json()])

    def forward_pass(self, table: str) -> list[object]:
        """All that decides a table's row for a view of a canvas."""
        layers = self.cut if table.startswith((TOKENS, TOKEN_SCALES)) else self.taps
        network = [self.backbone, self.weights, self.normalization, layers]
        return [network, self.image_size, self.precision]

    def as_json(self) -> dict[str, object]:
        """Without the keys of later versions where they say nothing, so that hashes stay."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        if self.flip:
            del values["flip"]
        return values


class TableKind(NamedTuple):
    row_shape: tuple[int, ...]
    dtype: str = "float16"
    view: int | None = None  # None for the unaugmented image


def table_kinds(
    shapes: Shapes,
    canvas_size: int,
    views: int,
    probes: int,
    token_shape: list[int] | None,
    *,
    pixels: bool,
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
    if token_shape:
        for number in (None, *range(views)):
            kinds[tokens_name(number)] = TableKind(tuple(token_shape), "int8", number)
            kinds[token_scales_name(number)] = TableKind((token_shape[0],), "float32", number)
    return kinds


def plan_tables(
    identity: Identity, shapes: Shapes, views: Views, *, pixels: bool
) -> dict[str, TableSpec]:
    """A cache's tables, for its views (K, images).

    A key covers only what its own table depends on, so that caches can share tables.
    """
    side = identity.canvas_size
    canvases: list[object] = [_TABLE_VERSION, SHARD_ROWS, identity.images, identity.decoding, side]
    view_hashes = [xxhash.xxh3_128_hexdigest(view.tobytes()) for view in views]
    kinds = table_kinds(
        shapes, side, len(views), identity.probes, identity.token_shape, pixels=pixels
    )
    tables = {}
    for name, (row_shape, dtype, view) in kinds.items():
        inputs = canvases if name == PIXELS else [canvases, *identity.forward_pass(name)]
        if view is not None:
            inputs = [inputs, view_hashes[view]]
        key = digest([name, inputs, row_shape, dtype])
        tables[name] = TableSpec(name, key, views.shape[1], row_shape, dtype, SHARD_ROWS)
    return tables
