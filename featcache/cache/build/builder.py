"""Stage one. The same build again keeps every intact shard and makes the rest."""

import dataclasses
import errno
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from featcache.cache.build.growth import row_sources, superseded
from featcache.cache.build.plan import BuildPlan, plan_build, plan_cache
from featcache.cache.build.reuse import ShardId, candidates, gather_intact_shards
from featcache.cache.build.scheduler import run_tasks
from featcache.cache.build.tasks import ShardTask
from featcache.cache.format.identity import PIXELS, views_each
from featcache.cache.format.layout import TABLES, own_files
from featcache.cache.format.manifest import Manifest, write_manifest
from featcache.cache.library import readable_manifests
from featcache.cache.reader import Cache
from featcache.durable import discard_partials, write_whole
from featcache.errors import CacheError, first_few, one_line
from featcache.locks import locked
from featcache.settings import BuildSettings
from featcache.stores.shards import ShardRecord

log = logging.getLogger(__name__)

_TO_SHRINK = "--no-pixels, fewer --views, fewer --probes or a smaller --image-size"


@dataclass(frozen=True)
class BuildResult:
    path: Path
    manifest: Manifest
    shards_built: int
    shards_reused: int
    images_computed: int = 0  # that went through the network
    stale: Sequence[Path] = ()  # the caches that this one takes the place of


def build_cache(settings: BuildSettings) -> BuildResult:
    """Build, finish or repair the cache that `settings` describe."""
    plan = plan_build(settings)
    identity = plan.manifest.identity
    log.info(
        f"Caching {len(plan.index):,} images of {one_line(plan.index.name)} with "
        f"{identity.backbone} at {identity.image_size} px, "
        f"{views_each(identity.views, identity.tune_last)}: "
        f"{decimal(plan.size)} {'with' if plan.manifest.has_pixels else 'without'} pixels, "
        f"in {plan.folder}"
    )
    if plan.folder.exists() and not os.access(plan.folder, os.W_OK):
        return _as_it_is(plan)
    if settings.pixels is False and plan.folder.exists():
        with locked(plan.folder):
            _drop_unfinished_pixels(plan.folder)
    _refuse_unless_it_fits(plan)
    try:
        with locked(plan.folder):
            return _build(plan)
    except KeyboardInterrupt:
        log.info("Stopped. The finished shards are kept, and the same command resumes.")
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise CacheError(
            f"There is no disk space left for {plan.folder}: {error.strerror}. The finished "
            f"shards are kept: free space and run the same command again, or use {_TO_SHRINK}."
        ) from error


def _build(plan: BuildPlan) -> BuildResult:
    discard_partials(plan.folder)
    before = _manifest_in(plan.folder)
    if before and before.has_pixels and not plan.manifest.has_pixels:
        # The build that this one waited for stored pixels.
        plan = plan_cache(plan.settings, plan.index, plan.manifest.identity, plan.manifest.shapes)
    # A finished cache stays open to its readers while it is repaired or given pixels.
    if before is None or not before.finished:
        write_manifest(plan.folder, plan.manifest)
        _write_files(plan)

    reused = gather_intact_shards(plan)
    finished = run_tasks(list(_tasks(plan, reused)), plan.settings)
    built = {
        (name, task.shard): record
        for task, written in finished
        for name, record in written.records.items()
    }
    records = reused | built
    shards = {
        name: [records[name, shard] for shard in range(table.shard_count)]
        for name, table in plan.manifest.tables.items()
    }
    manifest = dataclasses.replace(plan.manifest, shards=shards)
    _write_files(plan)
    discard_partials(plan.folder)  # of workers that died
    cache = Cache(plan.folder, manifest)
    cache.refuse_if_any(cache.wrong_sizes())
    if manifest != before:
        write_manifest(plan.folder, manifest)
    computed = sum(written.images_computed for _, written in finished)
    return BuildResult(plan.folder, manifest, len(built), len(reused), computed, superseded(plan))


def _as_it_is(plan: BuildPlan) -> BuildResult:
    """A read-only cache cannot be built, but it may need no building."""
    manifest = _manifest_in(plan.folder)
    if not (manifest and manifest.finished and manifest.tables == plan.manifest.tables):
        problems = ["it is not complete"]
    else:
        problems = list(Cache(plan.folder, manifest).wrong_checksums())
        if not problems:
            return BuildResult(plan.folder, manifest, 0, sum(map(len, manifest.shards.values())))
    raise CacheError(
        f"The cache {plan.folder} is read-only, and needs building:\n{first_few(problems)}\n"
        "Make it writable, or build in another --cache-dir."
    )


def _drop_unfinished_pixels(folder: Path) -> None:
    """--no-pixels is a remedy for a full disk, so it frees what a stopped build took for them."""
    before = _manifest_in(folder)
    if before and not (before.finished and before.has_pixels):
        for path in own_files(folder):
            if path.relative_to(folder).as_posix().startswith(f"{TABLES}/{PIXELS}"):
                path.unlink()


def _manifest_in(folder: Path) -> Manifest | None:
    return readable_manifests(folder.parent).get(folder)


def _write_files(plan: BuildPlan) -> None:
    for name, content in plan.files.items():
        path = plan.folder / name
        if not path.is_file() or path.read_bytes() != content:
            write_whole(path, content)


def _tasks(plan: BuildPlan, intact: dict[ShardId, ShardRecord]) -> Iterator[ShardTask]:
    tables, index, weights = plan.manifest.tables, plan.index, plan.manifest.origin.weights_file
    any_table = next(iter(tables.values()))  # all have the same rows
    is_whole = len(intact) == len(tables) * any_table.shard_count
    sources = {} if is_whole else row_sources(plan)
    for shard in range(any_table.shard_count):
        missing = {name: table for name, table in tables.items() if (name, shard) not in intact}
        if not missing:
            continue
        span = any_table.span(shard)
        rows = slice(span.start, span.stop)
        pixels = intact.get((PIXELS, shard))
        yield ShardTask(
            folder=plan.folder.resolve(),
            format=plan.manifest.format,
            identity=plan.manifest.identity,
            weights_file=Path(weights) if weights else None,
            device=plan.settings.device,
            shard=shard,
            missing=missing,
            stored_pixels=(tables[PIXELS], pixels) if pixels else None,
            sources={name: sources[name, shard] for name in missing if (name, shard) in sources},
            root=index.root,
            decoding=index.decoding,
            paths=index.paths[rows],
            hashes=index.files["hash"][rows],
            views=plan.views[:, rows],
        )


def _refuse_unless_it_fits(plan: BuildPlan) -> None:
    tables = plan.manifest.tables
    needed = sum(
        len(tables[name].span(shard)) * tables[name].row_bytes
        for (name, shard), paths in candidates(plan).items()
        if not paths
    )
    existing = next(folder for folder in plan.folder.resolve().parents if folder.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise CacheError(
            f"This cache needs {decimal(needed)} more, and the disk of {existing} has "
            f"{decimal(free)} free. Choose another --cache-dir, or shrink it with {_TO_SHRINK}."
        )
