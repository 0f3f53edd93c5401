"""The caches in a folder."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from featcache.cache.format.layout import INDEX
from featcache.cache.format.manifest import Manifest, NoCacheError, read_manifest
from featcache.cache.reader import Cache
from featcache.datasets.index import Index, Listing
from featcache.errors import CacheError


def survey(cache_dir: Path) -> dict[Path, Manifest | CacheError]:
    """Each cache's manifest, or why it cannot be read."""
    found: dict[Path, Manifest | CacheError] = {}
    for folder in sorted(cache_dir.glob("[!.]*")):
        try:
            found[folder] = read_manifest(folder)
        except NoCacheError:
            continue
        except CacheError as error:
            found[folder] = error
        except PermissionError as error:
            found[folder] = CacheError(f"{folder} cannot be read: {error.strerror}.")
    return found


def summaries(cache_dir: Path) -> list[dict[str, Any]]:
    """What `dccl cache list` shows."""
    return [
        found.summary(folder)
        if isinstance(found, Manifest)
        else {"path": str(folder), "error": str(found)}
        for folder, found in survey(cache_dir).items()
    ]


def readable_manifests(cache_dir: Path) -> dict[Path, Manifest]:
    found = survey(cache_dir).items()
    return {folder: manifest for folder, manifest in found if isinstance(manifest, Manifest)}


def known_indexes(cache_dir: Path, listing: Listing) -> Iterator[Index]:
    """What earlier builds learnt of these files, which spares reading them again."""
    seen = set()
    for folder, manifest in readable_manifests(cache_dir).items():
        if manifest.origin.root == str(listing.root) and manifest.files[INDEX] not in seen:
            with suppress(CacheError):
                yield Cache(folder, manifest).index
                seen.add(manifest.files[INDEX])
