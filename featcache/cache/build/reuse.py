"""Shards that need no building: a cache's own intact ones, and those of its neighbours.

Caches share a shard through a hard link. So each folder is whole, to be moved or removed alone,
while the disk holds the pixels of one dataset once.
"""

import shutil
from pathlib import Path

from featcache.cache.build.plan import BuildPlan
from featcache.cache.library import readable_manifests
from featcache.durable import replacing
from featcache.progress import track
from featcache.stores import STORES
from featcache.stores.shards import ShardRecord, inspect_shard

ShardId = tuple[str, int]  # a table's name and a shard's number


def candidates(plan: BuildPlan) -> dict[ShardId, list[Path]]:
    """For each shard, the files that may hold it already; the cache's own comes first."""
    store = STORES[plan.manifest.format]
    neighbours = readable_manifests(plan.folder.parent)
    found = {}
    for name, table in plan.manifest.tables.items():
        folders = [plan.folder] + [
            folder
            for folder, manifest in neighbours.items()
            if folder != plan.folder and manifest.tables.get(name) == table
        ]
        for shard in range(table.shard_count):
            paths = (folder / store.shard_name(table, shard) for folder in folders)
            found[name, shard] = [path for path in paths if path.is_file()]
    return found


def gather_intact_shards(plan: BuildPlan) -> dict[ShardId, ShardRecord]:
    """Check every candidate in full, and bring the neighbours' intact ones into the cache."""
    store = STORES[plan.manifest.format]
    present = {shard: paths for shard, paths in candidates(plan).items() if paths}
    intact: dict[ShardId, ShardRecord] = {}
    if not present:
        return intact
    with track("Checking what exists", len(present), "shards") as advance:
        for (name, shard), paths in present.items():
            table = plan.manifest.tables[name]
            own = plan.folder / store.shard_name(table, shard)
            for path in paths:
                if record := inspect_shard(path, table, shard):
                    if path != own:
                        _share(path, own)
                    intact[name, shard] = record
                    break
            advance(1)
    return intact


def _share(source: Path, target: Path) -> None:
    with replacing(target, tidy=False) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:  # another user's file, or a file system without links
            shutil.copyfile(source, partial)
