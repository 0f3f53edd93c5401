"""Whether a cache still matches its images and its network."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featcache.backbones.backbone import Backbone, Frozen, load_backbone
from featcache.cache.format.identity import SHARD_ROWS
from featcache.cache.format.manifest import Manifest
from featcache.cache.outputs import downloaded, frozen_outputs, token_errors
from featcache.cache.pixels import cache_pixels, is_reachable
from featcache.cache.reader import Cache
from featcache.datasets.index import Index, Listing
from featcache.datasets.indexer import changes, dark_images, read_thumbnails
from featcache.datasets.layouts.spreadsheet import columns_of
from featcache.datasets.layouts.table_columns import hashed, marked
from featcache.datasets.listings import Use
from featcache.datasets.negatives import negative_images
from featcache.datasets.sources import list_dataset
from featcache.datasets.thumbnails import Thumbnails, canvas_thumbnail
from featcache.device.memory import PassSize
from featcache.device.runtime import Runtime, upload
from featcache.errors import CacheError, DatasetError, first_few
from featcache.stores.table import Rows
from featcache.text import some
from featcache.views.parameters import plain_views

log = logging.getLogger(__name__)

# Of the distance between stored and recomputed anchors, over their length. In a ResNet-50, rounding
# gives up to 0.013 in fp16 and 0.08 in bf16, and a wrong view over 0.5. An older fp32 cache from a
# GPU holds TF32, which has the digits of fp16.
_TOLERANCES = {"fp32": 0.05, "fp16": 0.05, "bf16": 0.25}


def source_changes(
    cache: Cache, listing: Listing | None = None, *, rehash: bool = False, strict: bool = False
) -> list[str]:
    """How the images differ from those cached: `listing`, else the source if it is still there."""
    index = cache.index
    if listing is None:
        if not is_reachable(index.source):
            return []
        try:
            listing = list_dataset(str(index.source), Path(), use=Use.DEPLOY, quiet=True)
        except DatasetError as error:
            return [str(error)] if has_source(cache) else []
    return changes(index, listing, rehash=rehash, strict=strict)


def current_index(cache: Cache, source: Path | None = None) -> Index:
    """The index with what a split reads and no embedding depends on: groups, marks and thumbnails.

    A table may have been edited, and the index of an earlier release has none of the three.
    `source` is where the dataset is now, if that is known.
    """
    index, source = cache.index, source or cache.index.source
    if index.thumbnails is None and source != index.source:
        root = list_dataset(str(source), Path(), use=Use.DEPLOY, quiet=True).root
        thumbnails = read_thumbnails(dataclasses.replace(index, root=root))
        index = dataclasses.replace(index, thumbnails=thumbnails)
    if index.thumbnails is None and cache.manifest.has_pixels and not has_source(cache):
        index = dataclasses.replace(index, thumbnails=_thumbnails_of_pixels(cache))
    if is_reachable(source) and source.is_dir():  # the cache may be of a table of the same images
        return dataclasses.replace(index, columns=None, marks=None)
    if is_reachable(source) and source.is_file():
        columns = columns_of(source, index.root, index.paths)
        marks = marked(columns, index.paths)
        return dataclasses.replace(index, columns=hashed(columns, index.paths), marks=marks)
    if index.columns is None and source.suffix.lower() in (".csv", ".tsv"):
        log.warning(
            f"The cache {cache.path} is from an earlier dccl, and its table {source} is gone. If "
            "that had a split, group, patient or subject column, name it with --dataset, or the "
            "column is not obeyed."
        )
    return index


def _thumbnails_of_pixels(cache: Cache) -> Thumbnails:
    read, rows = cache_pixels(cache), np.arange(len(cache))
    shards = np.split(rows, rows[SHARD_ROWS::SHARD_ROWS])
    return np.stack([canvas_thumbnail(canvas) for shard in shards for canvas in read(shard)])


def has_source(cache: Cache) -> bool:
    """An emptied folder or an unmounted disk is a source that is gone."""
    index = cache.index
    files = (index.root / path for path in index.paths)
    return is_reachable(index.source) and any(map(is_reachable, files))


def warn_if_dark(cache: Cache) -> None:
    """For a cache that the user named. The first release took 65535 for white, for any camera."""
    if dark := dark_images(cache.index):
        log.warning(_darkness(cache, dark))
    if problem := _why_negatives(cache):
        log.warning(problem)


def refuse_if_dark(cache: Cache) -> None:
    # With one bright image outside the sample, a new build would be the same as this one.
    if dark_images(cache.index) and (dark := dark_images(cache.index, every=True)):
        raise CacheError(_darkness(cache, dark))
    if problem := _why_negatives(cache):
        raise CacheError(problem)


def _darkness(cache: Cache, dark: list[str]) -> str:
    return (
        f"The cache {cache.path} holds 16-bit images that come out dark: {some(dark, 3)}. "
        "Build it again, which fits the range to the dataset, or names the images to rescale:\n"
        f"  {_with_source(cache, cache.index).build_command(cache.path)}"
    )


def _why_negatives(cache: Cache) -> str | None:
    """Earlier releases took zero for black in every TIFF of over 8 bits."""
    negatives = negative_images(cache.index)
    if not negatives:
        return None
    return (
        f"The cache {cache.path} holds negatives of TIFFs that declare white as zero: "
        f"{some(negatives, 3)}. Build it again:\n"
        f"  {_with_source(cache, cache.index).build_command(cache.path)}"
    )


def _with_source(cache: Cache, listing: Listing | None) -> Manifest:
    if listing is None:
        return cache.manifest
    origin = dataclasses.replace(cache.manifest.origin, source=str(listing.source))
    return dataclasses.replace(cache.manifest, origin=origin)


def stale(cache: Cache, differences: list[str], listing: Listing | None = None) -> CacheError:
    manifest = _with_source(cache, listing)
    return CacheError(
        f"The cache {cache.path} is stale: the images in {manifest.origin.source} are not those "
        f"that it was built from.\n{first_few(differences)}\n"
        f"Undo that, or build a cache of the images as they are:\n"
        f"  {manifest.build_command(cache.path)}"
    )


def network_of(cache: Cache, weights: Path | None = None) -> Backbone:
    """The pre-trained network that the cache was made with, on the CPU."""
    if weights is None and (file := cache.manifest.origin.weights_file):
        weights = Path(file)
        if not is_reachable(weights):
            raise CacheError(
                f"The cache {cache.path} was made with the weights in {weights}, which is gone. "
                "Name that file's new place with --weights."
            )
        log.info(f"Using the cache's weights, {weights}")
    backbone = load_backbone(
        cache.identity.backbone, cache.identity.image_size, weights, quiet=True
    )
    check_weights(cache, backbone)
    return backbone


def check_weights(cache: Cache, backbone: Backbone) -> None:
    if backbone.pretrained_hash != cache.identity.weights:
        raise CacheError(
            f"The cache {cache.path} was made with other weights ({cache.identity.weights[:12]}) "
            f"than this {backbone.name} has ({backbone.pretrained_hash[:12]}). Name the cache's "
            "weights with --weights, or build a cache with these."
        )


def check_anchors(cache: Cache, backbone: Backbone, runtime: Runtime, rows: Rows) -> float:
    """Recompute a view of each row with the pre-trained `backbone`; the largest relative error.

    Of a cache without views, it is the plain image's embedding.
    """
    check_weights(cache, backbone)
    exact = Frozen(backbone, dataclasses.replace(runtime, precision="fp32"))
    numbers = np.arange(len(rows)) % max(1, cache.identity.views)

    def all_errors(size: int) -> NDArray[np.float32]:
        batches = [slice(start, start + size) for start in range(0, len(rows), size)]
        return np.concatenate(
            [_errors(cache, exact, rows[batch], numbers[batch]) for batch in batches]
        )

    with runtime.selected():
        errors = PassSize(runtime.inference_batch(backbone.image_size)).attempt(all_errors)
    # Pooled maps alone move less, under rounding and between views alike.
    tolerance = _TOLERANCES[cache.identity.precision] * (1 if cache.identity.probes else 0.5)
    if errors.max() > tolerance:
        raise CacheError(
            f"The cache {cache.path} does not hold what {backbone.name} computes here: the anchors "
            f"of {cache.index.paths[rows[errors.argmax()]]} are {errors.max():.0%} off. "
            "Remove it with `dccl cache remove` and build it again."
        )
    return float(errors.max())


def _errors(cache: Cache, frozen: Frozen, rows: Rows, numbers: Rows) -> NDArray[np.float32]:
    canvases = upload(cache_pixels(cache)(rows), frozen.runtime.device)
    identity = cache.identity
    if identity.views:
        views, probes = cache.views[numbers, rows], identity.probes
    else:
        views, probes = plain_views(len(rows), identity.canvas_size), None
    outputs = frozen_outputs(frozen, canvases, views, probes, identity.cut)
    outputs = downloaded(outputs, identity.backbone)
    computed = outputs.sketches if identity.views else outputs.embeddings
    stored = cache.sketches(rows, numbers) if identity.views else cache.embeddings(rows)
    fresh = computed.flatten(1).float().numpy()
    distances = np.linalg.norm(stored.reshape(fresh.shape) - fresh, axis=1)
    errors = distances / np.maximum(np.linalg.norm(fresh, axis=1), 1e-12)
    if identity.tune_last:
        tokens = cache.tokens(rows, numbers if identity.views else None)
        errors = np.maximum(errors, token_errors(tokens, outputs))
    return np.asarray(errors)
