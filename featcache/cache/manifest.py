"""`manifest.json`: what a cache is, where it came from, and the checksum of every file."""

import dataclasses
import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from featcache.backbones.description import Shapes
from featcache.cache.identity import FORMAT_VERSION, PIXELS, Identity, digest
from featcache.durable import write_whole
from featcache.errors import CacheError, damaged
from featcache.stores.shards import ShardRecord
from featcache.stores.table import Table

MANIFEST = "manifest.json"
INDEX = "index.npz"
VIEWS = "views.npy"
_UNKNOWN_BUILD = "dccl cache build, with the flags that made it"


@dataclass(frozen=True)
class FileRecord:
    bytes: int
    checksum: str


def file_record(content: bytes) -> FileRecord:
    return FileRecord(len(content), xxhash.xxh3_128_hexdigest(content))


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
    tables: dict[str, Table]
    files: dict[str, FileRecord]  # every file that is no shard
    shards: dict[str, list[ShardRecord]]  # by table; empty until the build ends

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

    def build_command(self, folder: Path) -> str:
        """The command that finishes, mends or renews the cache in `folder`."""
        identity, origin = self.identity, self.origin
        flags = {
            "--dataset": origin.source,
            "--cache-dir": folder.resolve().parent,
            "--backbone": identity.backbone,
            "--weights": origin.weights_file,
            "--image-size": identity.image_size,
            "--augment": identity.augment,
            "--views": identity.views,
            "--probes": identity.probes,
            "--view-seed": identity.view_seed or None,
            "--precision": identity.precision,
            "--format": self.format,
        }
        words = [str(word) for pair in flags.items() if pair[1] is not None for word in pair]
        words += ["--pixels" if self.has_pixels else "--no-pixels"]
        words += ["--skip-unreadable"] if self.skipped else []
        return shlex.join(["dccl", "cache", "build", *words])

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
            "views": self.identity.views,
            "probes": self.identity.probes,
            "precision": self.identity.precision,
            "format": self.format,
            "pixels": self.has_pixels,
            "bytes": self.size,
            "finished": self.finished,
            "identity": self.identity.hash,
            "format_version": FORMAT_VERSION,
        }


def write_manifest(folder: Path, manifest: Manifest) -> None:
    body = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    write_whole(
        folder / MANIFEST, json.dumps({**body, "checksum": digest(body)}, indent=1).encode()
    )


def read_manifest(folder: Path) -> Manifest:
    try:
        content = (folder / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        if is_cache(folder):
            raise damaged(folder, [f"{MANIFEST} is missing"], _UNKNOWN_BUILD) from None
        raise CacheError(
            f"{folder} is no cache: it has no {MANIFEST}. `dccl cache list` shows the caches."
        ) from None
    return parse_manifest(content, folder)


def parse_manifest(content: bytes, folder: Path) -> Manifest:
    try:
        body = json.loads(content)
        if body["format_version"] > FORMAT_VERSION:
            raise CacheError(
                f"The cache {folder} has format version {body['format_version']}, newer than the "
                f"{FORMAT_VERSION} that this dccl reads. Upgrade dccl, or build the cache anew."
            )
        is_sound = body.pop("checksum") == digest(body)
    except (ValueError, KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise damaged(folder, [f"{MANIFEST} does not match its checksum"], _UNKNOWN_BUILD)
    return _from_json(body)


def is_cache(folder: Path) -> bool:
    """Whether a build wrote here, however it ended."""
    return (folder / MANIFEST).is_file() or (folder / INDEX).is_file()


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
            name: Table(**table | {"row_shape": tuple(table["row_shape"])})
            for name, table in body["tables"].items()
        },
        files={name: FileRecord(**file) for name, file in body["files"].items()},
        shards={
            name: [ShardRecord(**shard) for shard in shards]
            for name, shards in body["shards"].items()
        },
    )
