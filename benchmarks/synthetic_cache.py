"""A cache of DomainNet's shape whose every value is synthetic. No network or image is involved."""

import copy
import dataclasses
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featcache.backbones.description import Shapes
from featcache.cache.build.plan import plan_cache
from featcache.cache.format.identity import Identity
from featcache.cache.format.manifest import Manifest, write_manifest
from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.index import FILE_FACTS, Index
from featcache.device.allocator import keep_freed_memory
from featcache.durable import write_whole
from featcache.settings import BuildSettings
from featcache.stores import STORES
from featcache.stores.shards import write_shard
from featcache.stores.table import Store, TableSpec

DOMAINNET = CATALOGUE["DomainNet"]
RESNET50 = Shapes(
    {"maxpool": 64, "layer1": 256, "layer2": 512, "layer3": 1024, "layer4": 2048}, 2048, True
)


def write_synthetic_cache(
    cache_dir: Path,
    store: str,
    images: int,
    views: int = 2,
    like: Manifest | None = None,
    classes: int = DOMAINNET.classes,
) -> Path:
    """Every shard of a table holds the same noise, under checksums of its own.

    It is of ResNet-50's shapes, or has the network and the tables of the cache that it is `like`.
    """
    keep_freed_memory()
    index = _index(cache_dir / "nowhere", images, classes)
    shapes = RESNET50 if views else RESNET50.without_layers()
    identity = Identity(
        images=index.fingerprint,
        decoding=index.decoding,
        canvas_size=256,
        backbone="synthetic",
        weights="synthetic",
        normalization={},
        taps=list(shapes.taps),
        image_size=224,
        precision="fp32",
        augment="aggressive",
        view_seed=0,
        views=views,
        probes=min(views, 1),
    )
    if like:
        of_images = {"images": index.fingerprint, "decoding": index.decoding, "views": views}
        identity, shapes = dataclasses.replace(like.identity, **of_images), like.shapes
    settings = BuildSettings(dataset=index.name, cache_dir=cache_dir, format=store, pixels=False)
    plan = plan_cache(settings, index, identity, shapes)
    for name, content in plan.files.items():
        write_whole(plan.folder / name, content)

    rng, shards = np.random.default_rng(0), {}
    for name, table in plan.manifest.tables.items():
        noise = rng.random((table.shard_rows, *table.row_shape))
        noise = (127 * noise if table.dtype == "int8" else noise).astype(table.dtype)
        noise.reshape(len(noise), -1)[:, 0] = np.arange(len(noise))  # for a reader to check
        writer = _encoding_once(STORES[store])
        shards[name] = []
        for shard in range(table.shard_count):
            values = noise[: len(table.span(shard))]
            shards[name].append(write_shard(plan.folder, writer, table, shard, values))
            evict(plan.folder / STORES[store].shard_name(table, shard))
    write_manifest(plan.folder, dataclasses.replace(plan.manifest, shards=shards))
    for name in ("manifest.json", *plan.files):
        evict(plan.folder / name)
    return plan.folder


def _encoding_once(store: Store) -> Store:
    """Encoding those same values for each shard would be most of the benchmark's time."""
    writer, encoded = copy.copy(store), {}

    def encode(table: TableSpec, values: NDArray[np.float16]) -> bytes:
        if len(values) not in encoded:
            encoded[len(values)] = store.encode(table, values)
        return encoded[len(values)]

    writer.encode = encode
    return writer


def evict(path: Path) -> None:
    """Drop a synced file from the page cache, so that its first read is cold."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _index(root: Path, images: int, classes: int) -> Index:
    domains, rows = tuple(DOMAINNET.counts), np.arange(images)
    domain_ids, labels = rows * len(domains) // images, rows % classes
    files = np.zeros(images, FILE_FACTS)
    files["hash"] = np.random.default_rng(0).integers(256, size=(images, 16))  # or all are copies
    files["width"] = files["height"] = 300
    return Index(
        name="synthetic",
        benchmark=None,
        source=root,
        root=root,
        decoding="plain",
        domains=domains,
        classes=tuple(f"class_{label:03}" for label in range(classes)),
        paths=[
            f"{domains[domain]}/class_{label:03}/{domains[domain]}_{label:03}_{row:06}.jpg"
            for row, domain, label in zip(range(images), domain_ids, labels, strict=True)
        ],
        domain_ids=domain_ids.astype(np.int32),
        labels=labels.astype(np.int32),
        files=files,
    )
