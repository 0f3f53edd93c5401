"""`manifest.json`: what a cache is, where it came from, and the checksum of every file."""

import dataclasses
import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from featcache.backbones.description import AS_IN_TIMM, CORRECTED, Shapes
from featcache.cache.format.identity import FORMAT_VERSION, PIXELS, TABLE_DTYPES, Identity
from featcache.cache.format.layout import INDEX, MANIFEST, VIEWS, has_layout, is_own
from featcache.durable import write_whole
from featcache.errors import CacheError, damaged
from featcache.hashing import digest
from featcache.stores import STORES
from featcache.stores.shards import ShardRecord, inspect_content
from featcache.stores.table import TableSpec

_UNKNOWN_BUILD = "dccl cache build, with the flags that made it"


class NoCacheError(CacheError):
    """A folder is something else than a cache, intact or not."""


@dataclass(frozen=True)
class FileRecord:
    bytes: int
    checksum: str


def file_record(content: bytes) -> FileRecord:
    return FileRecord(len(content), xxhash.xxh3_128_hexdigest(content))


@dataclass(frozen=True)
class ManifestEntry:
    """A file that a manifest lists."""

    name: str
    record: FileRecord | ShardRecord
    shard: tuple[TableSpec, int] | None = None

    def matches(self, file: BinaryIO) -> bool:
        found = inspect_content(file, *self.shard) if self.shard else file_record(file.read())
        return found == self.record


@dataclass(frozen=True)
class Origin:
    """Outside the identity: where the images and the weights were when the cache was built."""

    name: str
    benchmark: str | None
    source: str
    root: str
    weights_file: str | None


@dataclass(frozen=True)
class Manifest:
    identity: Identity
    format: str
    origin: Origin
    domains: dict[str, int]
    classes: list[str]
    skipped: list[str]
    shapes: Shapes
    tables: dict[str, TableSpec]
    files: dict[str, FileRecord]  # every file that is no shard
    shards: dict[str, list[ShardRecord]]  # by table; empty until the build ends
    weights_metadata: str | None = None  # the `dccl` entry of the weights' file, as it stood there

    @property
    def finished(self) -> bool:
        return bool(self.shards)

    @property
    def images(self) -> int:
        return sum(self.domains.values())

    @property
    def has_pixels(self) -> bool:
        return PIXELS in self.tables

    @property
    def size(self) -> int:
        shards = sum(shard.bytes for records in self.shards.values() for shard in records)
        return shards + sum(file.bytes for file in self.files.values())

    def entries(self) -> Iterator[ManifestEntry]:
        for name, file in self.files.items():
            yield ManifestEntry(name, file)
        for name, records in self.shards.items():
            table = self.tables[name]
            for number, record in enumerate(records):
                path = STORES[self.format].shard_name(table, number)
                yield ManifestEntry(path, record, (table, number))

    def build_command(self, folder: Path) -> str:
        """The command that finishes, repairs or renews the cache in `folder`."""
        identity, origin = self.identity, self.origin
        of_views = {
            "--augment": identity.augment,
            "--views": identity.views,
            "--probes": identity.probes,
            "--view-seed": identity.view_seed or None,
        }
        flags = {
            "--dataset": origin.source,
            "--cache-dir": folder.resolve().parent,
            "--backbone": identity.backbone + (AS_IN_TIMM if self._may_be_corrected_now else ""),
            "--weights": origin.weights_file,
            "--image-size": identity.image_size,
            **(of_views if identity.views else {"--views": 0}),
            "--tune-last": identity.tune_last,
            "--precision": identity.precision,
            "--format": self.format,
        }
        words = [str(word) for pair in flags.items() if pair[1] is not None for word in pair]
        words += [] if identity.flip else ["--no-flip"]
        words += ["--pixels" if self.has_pixels else "--no-pixels"]
        words += ["--skip-unreadable"] if self.skipped else []
        return shlex.join(["dccl", "cache", "build", *words])

    @property
    def _may_be_corrected_now(self) -> bool:
        """Told without timm, which is slow to import. A needless suffix changes nothing."""
        name, taps = self.identity.backbone, self.shapes.taps
        taps_every_block = "blocks.0" in taps and "patch_embed" not in taps
        is_of_one_width = len(set(taps.values())) == 1
        is_affected = re.search("dinov3|_clip_", name) or (taps_every_block and is_of_one_width)
        return bool(is_affected) and not name.endswith(CORRECTED)

    def summary(self, folder: Path) -> dict[str, Any]:
        """What `dccl cache info` shows."""
        return {
            "path": str(folder),
            "dataset": self.origin.name,
            "source": self.origin.source,
            "images": self.images,
            "domains": self.domains,
            "classes": self.classes,
            "skipped": self.skipped,
            "backbone": self.identity.backbone,
            "weights_hash": self.identity.weights,
            "image_size": self.identity.image_size,
            "augment": self.identity.augment,
            "flip": self.identity.flip and self.identity.views > 0,
            "views": self.identity.views,
            "probes": self.identity.probes,
            "tune_last": self.identity.tune_last,
            "precision": self.identity.precision,
            "format": self.format,
            "pixels": self.has_pixels,
            "bytes": self.size,
            "finished": self.finished,
            "identity": self.identity.hash,
            "format_version": self.identity.format_version,
        }


def encode_manifest(manifest: Manifest) -> bytes:
    body = {"format_version": manifest.identity.format_version, **dataclasses.asdict(manifest)}
    body["identity"] = manifest.identity.as_json()
    if manifest.weights_metadata is None:
        del body["weights_metadata"]
    return json.dumps({**body, "checksum": digest(body)}, indent=1).encode()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / MANIFEST, encode_manifest(manifest))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    is_there = path.is_file()
    if is_there and (manifest := parse_manifest(path.read_bytes(), str(folder))):
        return manifest
    if has_layout(folder):
        problem = "is damaged" if is_there else "is missing"
        raise damaged(folder, [f"{MANIFEST} {problem}"], _UNKNOWN_BUILD)
    raise NoCacheError(
        f"{folder} is no cache: it has no cache's {MANIFEST}. `dccl cache list` shows the caches."
    )


def parse_manifest(content: bytes, place: str) -> Manifest | None:
    """None for what is no intact manifest. One may come from anybody, so its names are checked."""
    try:
        body = json.loads(content)
        if "identity" in body and body["format_version"] > FORMAT_VERSION:
            raise CacheError(
                f"The cache {place} has format version {body['format_version']}, newer than the "
                f"{FORMAT_VERSION} that this dccl reads. Upgrade dccl, or build the cache anew."
            )
        if body.pop("checksum") != digest(body):
            return None
        manifest = _from_json(body)
        return manifest if _is_well_formed(manifest) else None
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError):
        return None


def _is_well_formed(manifest: Manifest) -> bool:
    tables, store = manifest.tables, STORES[manifest.format]
    headers = {store.header_name(table) for table in tables.values()}
    shard_counts = {name: len(records) for name, records in manifest.shards.items()}
    return (
        manifest.files.keys() == {INDEX, VIEWS, *headers}
        and all(map(is_own, headers))
        and all(table.dtype in TABLE_DTYPES for table in tables.values())
        and shard_counts in ({}, {table.name: table.shard_count for table in tables.values()})
    )


def _from_json(body: dict[str, Any]) -> Manifest:
    return Manifest(
        identity=Identity(**body["identity"]),
        format=body["format"],
        origin=Origin(**body["origin"]),
        domains=body["domains"],
        classes=body["classes"],
        skipped=body["skipped"],
        shapes=Shapes(**body["shapes"]),
        tables={
            name: TableSpec(**table | {"row_shape": tuple(table["row_shape"])})
            for name, table in body["tables"].items()
        },
        files={name: FileRecord(**file) for name, file in body["files"].items()},
        shards={
            name: [ShardRecord(**shard) for shard in shards]
            for name, shards in body["shards"].items()
        },
        weights_metadata=body.get("weights_metadata"),
    )
