"""From build settings to the cache that they describe, before anything is written."""

import logging
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featcache.backbones.backbone import Backbone, load_backbone
from featcache.backbones.cut import find_cut
from featcache.backbones.description import Shapes, short_name
from featcache.backbones.metadata import weights_metadata
from featcache.backbones.sources import stored_name
from featcache.cache.format.identity import SHARD_ROWS, Identity, plan_tables
from featcache.cache.format.index_file import encode_index, encode_views
from featcache.cache.format.layout import INDEX, VIEWS
from featcache.cache.format.manifest import Manifest, Origin, file_record
from featcache.cache.library import known_indexes, readable_manifests
from featcache.datasets.catalogue import CATALOGUE, Benchmark
from featcache.datasets.images import canvas_size
from featcache.datasets.index import Index
from featcache.datasets.indexer import index_dataset
from featcache.datasets.listings import Use
from featcache.datasets.sources import list_dataset
from featcache.device.runtime import Runtime
from featcache.settings import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, BuildSettings
from featcache.stores import STORES
from featcache.views.parameters import VIEW, Views, draw_views, stored_seeds

log = logging.getLogger(__name__)

DEFAULT_PIXELS_UP_TO = 20 * 10**9
_VIEWS_DRAWN_AT_ONCE = 64 * SHARD_ROWS


@dataclass(frozen=True)
class BuildPlan:
    settings: BuildSettings
    folder: Path
    manifest: Manifest  # unfinished
    index: Index
    views: Views  # (K, images)
    files: dict[str, bytes]  # every file that is no shard

    @property
    def size(self) -> int:
        """The finished cache's bytes, less the stores' few a row."""
        tables = self.manifest.tables.values()
        return self.manifest.size + sum(table.rows * table.row_bytes for table in tables)


def plan_build(settings: BuildSettings) -> BuildPlan:
    assert settings.dataset is not None
    # With a scheduler, --device is the workers': this machine may have no such device.
    runtime = Runtime.choose("auto" if settings.scheduler else settings.device, settings.precision)
    listing = list_dataset(settings.dataset, settings.data_dir, use=Use.DEPLOY)
    image_size = settings.image_size or DEFAULT_IMAGE_SIZE
    name = stored_name(settings.backbone or DEFAULT_BACKBONE)
    backbone = load_backbone(name, image_size, settings.weights)
    views, probes = views_and_probes(settings, listing.benchmark)
    shapes = stored_shapes(backbone, views)
    cut, token_shape = stored_tokens(backbone, settings.tune_last)
    index = index_dataset(
        listing,
        skip_unreadable=settings.skip_unreadable,
        known=known_indexes(settings.cache_dir, listing),
        rehash=True,
    )
    identity = Identity(
        images=index.fingerprint,
        decoding=index.decoding,
        canvas_size=canvas_size(image_size),
        backbone=backbone.name,
        weights=backbone.pretrained_hash,
        normalization=backbone.normalization,
        taps=list(shapes.taps),
        image_size=image_size,
        precision=runtime.precision,
        # Without views, how they would be drawn tells no two caches apart.
        augment=(settings.augment or "aggressive") if views else "none",
        flip=settings.flip is not False or not views,
        view_seed=settings.view_seed if views else 0,
        views=views,
        probes=probes,
        tune_last=settings.tune_last,
        cut=cut,
        token_shape=token_shape,
    )
    return plan_cache(settings, index, identity, shapes)


def views_and_probes(settings: BuildSettings, benchmark: str | None) -> tuple[int, int]:
    views, probes = CATALOGUE[benchmark].cached if benchmark else Benchmark.cached
    if settings.views == 0:
        return 0, 0
    return settings.views or views, probes if settings.probes is None else settings.probes


def stored_shapes(backbone: Backbone, views: int) -> Shapes:
    if not views:
        return backbone.shapes.without_layers()
    backbone.require_layers()
    return backbone.shapes


def stored_tokens(backbone: Backbone, tune_last: int | None) -> tuple[str | None, list[int] | None]:
    """The block whose input is stored, and that input's positions and channels."""
    if tune_last is None:
        return None, None
    cut = find_cut(backbone, tune_last)  # which refuses a network that could not train from it
    return cut.blocks[0], list(cut.token_shape)


def pixels_by_default(images: int, canvas_size: int, views: int) -> bool:
    return views > 0 and images * 3 * canvas_size**2 < DEFAULT_PIXELS_UP_TO


def plan_cache(
    settings: BuildSettings, index: Index, identity: Identity, shapes: Shapes
) -> BuildPlan:
    """The plan as the cache folder now stands: a cache never loses the pixels that it has."""
    folder, before = _place(settings, index.name, identity)
    pixels = settings.pixels
    if before and before.has_pixels and (before.finished or pixels is None):
        pixels = True
    elif pixels is None:
        pixels = pixels_by_default(len(index), identity.canvas_size, identity.views)

    views = stored_views(index, identity)
    tables = plan_tables(identity, shapes, views, pixels=pixels)
    store = STORES[settings.format]
    files = {INDEX: encode_index(index), VIEWS: encode_views(views)}
    files |= {store.header_name(table): store.header(table) for table in tables.values()}
    weights_file = str(settings.weights.resolve()) if settings.weights else None
    metadata = weights_metadata(identity.backbone, settings.weights)
    if metadata is None and before:  # the same weights, from a file that says less of them
        metadata = before.weights_metadata
    manifest = Manifest(
        identity=identity,
        format=settings.format,
        origin=Origin(
            index.name, index.benchmark, str(index.source), str(index.root), weights_file
        ),
        domains=index.domain_counts(),
        classes=list(index.classes),
        skipped=list(index.skipped),
        shapes=shapes,
        tables=tables,
        files={name: file_record(content) for name, content in files.items()},
        shards={},
        weights_metadata=metadata,
    )
    return BuildPlan(settings, folder, manifest, index, views, files)


def stored_views(index: Index, identity: Identity) -> Views:
    views = np.empty((identity.views, len(index)), VIEW)
    for number in range(identity.views):
        for rows in _pieces(len(index)):
            seeds = stored_seeds(identity.view_seed, index.paths[rows], number)
            views[number, rows] = draw_views(
                seeds, index.files[rows], identity.canvas_size, identity.augment, identity.flip
            )
    return views


def _pieces(count: int) -> Iterator[slice]:
    for start in range(0, count, _VIEWS_DRAWN_AT_ONCE):
        yield slice(start, start + _VIEWS_DRAWN_AT_ONCE)


def _place(
    settings: BuildSettings, dataset: str, identity: Identity
) -> tuple[Path, Manifest | None]:
    """The cache's folder, under whatever name it has by now, and its manifest if it has one."""
    found = [
        (folder, manifest)
        for folder, manifest in readable_manifests(settings.cache_dir).items()
        if (manifest.identity, manifest.format) == (identity, settings.format)
    ]
    for twin, _ in found[1:]:
        if not twin.samefile(found[0][0]):
            command = shlex.join(["dccl", "cache", "copy", str(found[0][0]), str(twin)])
            log.warning(
                f"{twin} is a second copy, and is left as it is. To repair it:\n  {command}"
            )
    if found:
        return found[0]
    words = [
        re.sub(r"\W+", "_", dataset)[:40],
        short_name(identity.backbone),
        f"{identity.image_size}px",
        f"k{identity.views}",
        *([f"last{identity.tune_last}"] if identity.tune_last else []),
        settings.format,
        identity.hash[:10],
    ]
    return settings.cache_dir / "-".join(words), None
