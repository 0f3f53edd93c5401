"""Copying a cache, checking each file as it leaves and again where it lands.

The copy is an unfinished cache until its last write, that of the whole manifest. So nothing trains
from half of one, and the same command knows its own work and resumes it.
"""

import dataclasses
import io
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePosixPath

from featcache.cache.format.layout import MANIFEST, is_scratch
from featcache.cache.format.manifest import Entry, Manifest, encode_manifest, parse_manifest
from featcache.cache.places import Place, place_at
from featcache.device.prefetch import prefetched
from featcache.errors import CacheError
from featcache.progress import track

_FILES_AT_ONCE = 4


@dataclass(frozen=True)
class Copy:
    source: str
    path: str
    bytes: int
    files_copied: int
    files_reused: int


def copy_cache(source: str, destination: str) -> Copy:
    """Each is a cache's own folder or URL. The destination is new, empty, or this same cache."""
    origin, target = place_at(source), place_at(destination)
    manifest = _manifest_at(origin, source)
    if manifest is None:
        raise CacheError(f"{source} is no cache: it has no intact {MANIFEST}.")
    if not manifest.finished:
        raise CacheError(f"The cache {source} is unfinished. Finish its build or copy first.")

    def bring(entry: Entry) -> bool:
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
    return Copy(source, destination, manifest.size, copied, len(entries) - copied)


def _refuse_unless_free(
    target: Place, destination: str, manifest: Manifest, source: str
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


def _manifest_at(place: Place, address: str) -> Manifest | None:
    return parse_manifest(place.read(MANIFEST) or b"", address)


def _is_intact(content: bytes | None, entry: Entry) -> bool:
    return content is not None and entry.matches(io.BytesIO(content))


def _write_checked(target: Place, destination: str, name: str, content: bytes) -> None:
    target.write(name, content)
    if target.read(name) != content:
        raise CacheError(f"{name} did not arrive whole at {destination}. Copy the cache again.")
