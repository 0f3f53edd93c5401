"""Deleting a cache: its own files, by their names, and nothing else that lies among them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from featcache.cache.format.layout import MANIFEST, TABLES, has_layout, own_files
from featcache.cache.format.manifest import read_manifest
from featcache.errors import CacheError, busy
from featcache.locks import LOCK, locked


@dataclass(frozen=True)
class RemovalResult:
    path: Path
    bytes_freed: int
    bytes_shared: int  # of shards that stay on the disk, as other caches link to them
    kept: list[str]  # files that were not the cache's


def remove_cache(folder: Path) -> RemovalResult:
    """Remove a cache that nothing is writing, be it intact, unfinished or damaged."""
    if not has_layout(folder):
        read_manifest(folder)  # refuses what is no cache
    if folder.is_symlink():
        raise CacheError(
            f"{folder} is a link to the cache {folder.resolve()}. Name that to remove the cache, "
            "or delete the link itself."
        )
    freed = shared = 0
    with locked(folder, busy(folder)):
        # The manifest goes last, so that a removal that is stopped leaves a cache to remove.
        for path in sorted(own_files(folder), key=lambda path: path.name in (MANIFEST, LOCK)):
            status = path.lstat()
            path.unlink()
            if status.st_nlink > 1:
                shared += status.st_size
            else:
                freed += status.st_size
    for emptied in [*(folder / TABLES).glob("*"), folder / TABLES, folder]:
        with suppress(OSError):
            emptied.rmdir()
    kept = [
        str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if not path.is_dir()
    ]
    return RemovalResult(folder, freed, shared, kept)
