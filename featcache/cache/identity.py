"""Everything that decides a cache's values, and the tables that follow from it."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass

import xxhash

from featcache.backbones.description import Shapes
from featcache.stores.table import Table
from featcache.views.parameters import Views

FORMAT_VERSION = 1
SHARD_ROWS = 256

PIXELS = "pixels"
POOLED = "pooled"
PLAIN_EMBEDDINGS = "embeddings"
TABLE_PATTERN = r"pixels|pooled|embeddings|(sketches|embeddings)_\d+"


def sketches_name(view: int) -> str:
    return f"sketches_{view}"


def embeddings_name(view: int) -> str:
    return f"embeddings_{view}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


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

    @property
    def hash(self) -> str:
        return digest([FORMAT_VERSION, dataclasses.asdict(self)])


def plan_tables(
    identity: Identity, shapes: Shapes, views: Views, *, pixels: bool
) -> dict[str, Table]:
    """A cache's tables, for its views (K, images).

    A key covers only what its own table depends on, so that caches can share tables.
    """
    rows, side, channels = views.shape[1], identity.canvas_size, sum(shapes.taps.values())
    canvases = [FORMAT_VERSION, SHARD_ROWS, identity.images, identity.decoding, side]
    network = [identity.backbone, identity.weights, identity.normalization, identity.taps]
    outputs = [canvases, network, identity.image_size, identity.precision]
    tables: dict[str, Table] = {}

    def add(name: str, inputs: object, row_shape: tuple[int, ...], dtype: str = "float16") -> None:
        key = digest([name, inputs, row_shape, dtype])
        tables[name] = Table(name, key, rows, row_shape, dtype, SHARD_ROWS)

    if pixels:
        add(PIXELS, canvases, (side, side, 3), "uint8")
    add(POOLED, outputs, (channels,))
    if not shapes.embedding_is_pooled:
        add(PLAIN_EMBEDDINGS, outputs, (shapes.width,))
    for number, parameters in enumerate(views):
        inputs = [outputs, xxhash.xxh3_128_hexdigest(parameters.tobytes())]
        add(sketches_name(number), inputs, (channels, 1 + identity.probes))
        if not shapes.embedding_is_pooled:
            add(embeddings_name(number), inputs, (shapes.width,))
    return tables
