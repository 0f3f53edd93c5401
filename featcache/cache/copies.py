"""Copying a cache, checking each file as it leaves and again where it lands.

The copy is an unfinished cache until its last write, that of the whole manifest. So nothing trains
from half of one, and the same command knows its own work and resumes it.
"""

import dataclasses
import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol

import fsspec
from fsspec.implementations.local import LocalFileSystem

from featcache.cache.format.layout import MANIFEST, is_scratch
from featcache.cache.format.manifest import Manifest, ManifestEntry, encode_manifest, parse_manifest
from featcache.device.prefetch import prefetched
from featcache.durable import discard_partials, write_whole
from featcache.errors import CacheError, busy
from featcache.locks import locked
from featcache.progress import track
from featcache.settings import several

_FILES_AT_ONCE = 4
_OBJECT_STORES = {"s3", "gs", "abfs"}


class CopyEndpoint(Protocol):
    """A folder on this machine, or a URL that fsspec can reach."""

    def names(self) -> list[str]:
        """What lies directly in it."""

    def read(self, name: str) -> bytes | None:
        """None for a file that is not there."""

    def write(self, name: str, content: bytes) -> None: ...

    def writing(self) -> AbstractContextManager[None]:
        """Keeps other writers out, where the place can."""


def endpoint_at(address: str) -> CopyEndpoint:
    if "://" not in address:
        return LocalEndpoint(Path(address).expanduser())
    with _explained(address):
        system, root = fsspec.url_to_fs(address, skip_instance_cache=True)
    if isinstance(system, LocalFileSystem):
        return LocalEndpoint(Path(root))
    return RemoteEndpoint(address, system, root.rstrip("/"))


class LocalEndpoint:
    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> list[str]:
        return [path.name for path in self._path.iterdir()] if self._path.exists() else []

    def read(self, name: str) -> bytes | None:
        path = self._path / name
        return path.read_bytes() if path.is_file() else None

    def write(self, name: str, content: bytes) -> None:
        write_whole(self._path / name, content, tidy=False)  # `writing` has tidied

    @contextmanager
    def writing(self) -> Iterator[None]:
        with locked(self._path, busy(self._path)):
            discard_partials(self._path)
            yield


class RemoteEndpoint:
    """It asks for nothing outside its own folder, to which a key may be limited."""

    def __init__(self, address: str, system: fsspec.AbstractFileSystem, root: str) -> None:
        self._address = address
        self._system = system
        self._root = root

    def names(self) -> list[str]:
        with _explained(self._address):
            found = self._listed(self._root)
        if self._root in found:
            return [self._root.rpartition("/")[2]]  # a file, which lists itself
        return [name for path in found if (name := path.removeprefix(self._root).strip("/"))]

    def read(self, name: str) -> bytes | None:
        path = f"{self._root}/{name}"
        with _explained(self._address):
            try:
                return bytes(self._system.cat_file(path))
            except FileNotFoundError:
                return None
            except PermissionError:
                # To a key that may not list the whole bucket, S3 says this of a missing file too.
                if path in self._listed(path.rpartition("/")[0]):
                    raise
                return None

    def write(self, name: str, content: bytes) -> None:
        path = f"{self._root}/{name}"
        with _explained(self._address):
            # These have no folders: making one asks for the bucket, or makes a misspelt one.
            if _OBJECT_STORES.isdisjoint(several(self._system.protocol)):
                self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._system.pipe_file(path, content)

    def writing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _listed(self, folder: str) -> list[str]:
        try:
            return list(self._system.ls(folder, detail=False))
        except FileNotFoundError:
            return []


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each storage service's client raises its own kinds
        raise CacheError(f"Cannot use {address}: {error}") from error


@dataclass(frozen=True)
class CopyResult:
    source: str
    path: str
    bytes: int
    files_copied: int
    files_reused: int


def copy_cache(source: str, destination: str) -> CopyResult:
    """Each is a cache's own folder or URL. The destination is new, empty, or this same cache."""
    origin, target = endpoint_at(source), endpoint_at(destination)
    manifest = _manifest_at(origin, source)
    if manifest is None:
        raise CacheError(f"{source} is no cache: it has no intact {MANIFEST}.")
    if not manifest.finished:
        raise CacheError(f"The cache {source} is unfinished. Finish its build or copy first.")

    def bring(entry: ManifestEntry) -> bool:
        if _is_intact(target.read(entry.name), entry):
            return False
        content = origin.read(entry.name)
        if content is None or not _is_intact(content, entry):
            raise CacheError(
                f"The cache {source} is damaged: {entry.name} is missing, damaged or from another "
                "build. Repair it by building it again, and then copy it again."
            )
        _write_checked(target, destination, entry.name, content)
        return True

    entries, copied = list(manifest.entries()), 0
    _refuse_unless_free(target, destination, manifest, source)  # before a lock is left there
    with target.writing(), track("Copying", manifest.size, "bytes") as advance:
        is_listed = _refuse_unless_free(target, destination, manifest, source) == manifest
        if not is_listed:
            target.write(MANIFEST, encode_manifest(dataclasses.replace(manifest, shards={})))
        with closing(prefetched(bring, entries, _FILES_AT_ONCE)) as outcomes:
            for entry, was_copied in zip(entries, outcomes, strict=True):
                copied += was_copied
                advance(entry.record.bytes)
        if not is_listed:
            _write_checked(target, destination, MANIFEST, encode_manifest(manifest))
    return CopyResult(source, destination, manifest.size, copied, len(entries) - copied)


def _refuse_unless_free(
    target: CopyEndpoint, destination: str, manifest: Manifest, source: str
) -> Manifest | None:
    """The manifest of an earlier copy, if that is what the destination holds."""
    if all(map(is_scratch, target.names())):
        return None
    found = _manifest_at(target, destination)
    if found is None or (found.identity, found.format) != (manifest.identity, manifest.format):
        raise CacheError(
            f"{destination} holds something other than this cache. Name a new or empty folder for "
            f"the copy, such as {destination.rstrip('/')}/{PurePosixPath(source).name}"
        )
    if found.has_pixels and not manifest.has_pixels:
        raise CacheError(
            f"{destination} holds this cache with pixels, which {source} lacks. Remove it first, "
            "or name a new folder for the copy."
        )
    return found


def _manifest_at(place: CopyEndpoint, address: str) -> Manifest | None:
    return parse_manifest(place.read(MANIFEST) or b"", address)


def _is_intact(content: bytes | None, entry: ManifestEntry) -> bool:
    return content is not None and entry.matches(io.BytesIO(content))


def _write_checked(target: CopyEndpoint, destination: str, name: str, content: bytes) -> None:
    target.write(name, content)
    if target.read(name) != content:
        raise CacheError(f"{name} did not arrive whole at {destination}. Copy the cache again.")
