"""Runs a build's tasks on Dask: in this process, on a local cluster or on someone's scheduler."""

import functools
from collections.abc import Iterator

from dask.base import compute
from dask.delayed import delayed

from featcache.cache.reuse import ShardId
from featcache.cache.tasks import Finished, ShardTask, frozen_network, run_task
from featcache.progress import Advance, track
from featcache.settings import BuildSettings
from featcache.stores.shards import ShardRecord


def run_tasks(tasks: list[ShardTask], settings: BuildSettings) -> dict[ShardId, ShardRecord]:
    if not tasks:
        return {}
    with track("Building", sum(task.work for task in tasks), "views") as advance:
        if settings.workers or settings.scheduler:
            from featcache.cache.dispatching import on_cluster  # slow to import, and seldom needed

            finished = on_cluster(tasks, settings, advance)
        else:
            finished = _in_process(tasks, advance)
        return {
            (name, task.shard): record
            for task, records in finished
            for name, record in records.items()
        }


def _in_process(tasks: list[ShardTask], advance: Advance) -> Iterator[Finished]:
    # Wrapped, because Dask would take a dataclass apart to look for tasks inside it.
    graph = [delayed(functools.partial(run_task, task, advance))() for task in tasks]
    try:
        yield from zip(tasks, compute(*graph, scheduler="synchronous"), strict=True)
    finally:
        frozen_network.cache_clear()
