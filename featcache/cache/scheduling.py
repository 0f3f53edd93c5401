"""Runs a build's tasks on Dask: in this process, on a local cluster or on someone's scheduler."""

import functools
from collections.abc import Iterator

import dask

from featcache.cache.reuse import ShardId
from featcache.cache.tasks import ShardTask, frozen_network, run_task
from featcache.progress import Advance, track
from featcache.settings import BuildSettings
from featcache.stores.shards import ShardRecord

Finished = tuple[ShardTask, dict[str, ShardRecord]]


def run_tasks(tasks: list[ShardTask], settings: BuildSettings) -> dict[ShardId, ShardRecord]:
    if not tasks:
        return {}
    with track("Building", sum(task.work for task in tasks), "views") as advance:
        if settings.workers or settings.scheduler:
            finished = _on_cluster(tasks, settings, advance)
        else:
            finished = _in_process(tasks, advance)
        return {
            (name, task.shard): record
            for task, records in finished
            for name, record in records.items()
        }


def _in_process(tasks: list[ShardTask], advance: Advance) -> Iterator[Finished]:
    # Wrapped, because Dask would take a dataclass apart to look for tasks inside it.
    graph = [dask.delayed(functools.partial(run_task, task, advance))() for task in tasks]
    try:
        yield from zip(tasks, dask.compute(*graph, scheduler="synchronous"), strict=True)
    finally:
        frozen_network.cache_clear()


def _on_cluster(
    tasks: list[ShardTask], settings: BuildSettings, advance: Advance
) -> Iterator[Finished]:
    from distributed import as_completed  # slow to import, and most builds do without

    from featcache.cluster import cluster_client

    with cluster_client(settings.scheduler, settings.workers, settings.device) as client:
        futures = {
            client.submit(functools.partial(run_task, task), pure=False): task for task in tasks
        }
        for future, records in as_completed(futures, with_results=True):
            advance(futures[future].work)
            yield futures[future], records
