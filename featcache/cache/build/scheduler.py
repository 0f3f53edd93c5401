"""Runs a build's tasks: in this process, on a local Dask cluster or on someone's scheduler."""

import logging
from collections.abc import Iterator

from featcache.cache.build.passes import frozen_network
from featcache.cache.build.tasks import Finished, ShardTask, run_task
from featcache.device.prefetch import prefetched
from featcache.device.runtime import Runtime
from featcache.progress import Advance, track
from featcache.settings import BuildSettings

log = logging.getLogger(__name__)

# A host takes about three times as long to decode and write a shard as a GPU to compute it.
_TASKS_A_GPU = 4


def run_tasks(tasks: list[ShardTask], settings: BuildSettings) -> list[Finished]:
    if not tasks:
        return []
    identity, at_once = tasks[0].identity, 1
    if settings.scheduler:
        log.info(f"Building on the cluster's workers, in {identity.precision}.")
    else:
        runtime = Runtime.choose(settings.device, identity.precision)
        log.info(
            f"Building on {runtime}, {runtime.inference_batch(identity.image_size)} images a pass."
        )
        at_once = _TASKS_A_GPU if runtime.is_cuda else 1
    with track("Building", sum(task.work for task in tasks), "views") as advance:
        if settings.workers or settings.scheduler:
            from featcache.cache.build.dispatcher import (
                on_cluster,  # slow to import, and seldom needed
            )

            finished = on_cluster(tasks, settings, advance, at_once)
        else:
            finished = _in_process(tasks, at_once, advance)
        return list(finished)


def _in_process(tasks: list[ShardTask], at_once: int, advance: Advance) -> Iterator[Finished]:
    def run(task: ShardTask) -> Finished:
        return task, run_task(task, advance)

    try:
        # Only the main thread can be interrupted, and a CPU's task takes a minute.
        yield from prefetched(run, tasks, at_once) if at_once > 1 else map(run, tasks)
    finally:
        frozen_network.cache_clear()
