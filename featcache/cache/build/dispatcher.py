"""Feeds a build's tasks to a Dask cluster, a few ahead of its workers."""

import functools
import logging
import queue
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError

from distributed import Client, Future, KilledWorker
from distributed.comm.core import CommClosedError
from distributed.utils import silence_logging_cmgr

from featcache.cache.build.tasks import Finished, ShardTask, TaskResult, run_task
from featcache.cluster import cluster_client
from featcache.errors import CacheError, DcclError
from featcache.progress import Advance
from featcache.settings import BuildSettings

Outcome = TaskResult | DcclError | OSError

log = logging.getLogger(__name__)

_TASKS_A_THREAD = 2
# An adaptive cluster asks for workers by the tasks that wait, so some always do.
_SPARE_TASKS = 16
_SECONDS_BETWEEN_LOOKS = 2
_RESUMES = "The finished shards are kept, and the same command resumes."


def on_cluster(
    tasks: list[ShardTask], settings: BuildSettings, advance: Advance, at_once: int = 1
) -> Iterator[Finished]:
    with (
        silence_logging_cmgr(logging.CRITICAL),  # Dask logs a traceback for each failure below
        cluster_client(settings.scheduler, settings.workers, settings.device, at_once) as client,
    ):
        try:
            for task, future in _as_they_end(client, deque(tasks), settings.scheduler):
                yield task, _written(task, future)
                advance(task.work)
        except (CancelledError, ConnectionError, CommClosedError) as error:
            raise CacheError(f"The Dask scheduler went away. {_RESUMES}") from error


def _as_they_end(
    client: Client, waiting: deque[ShardTask], scheduler: str | None
) -> Iterator[tuple[ShardTask, "Future[Outcome]"]]:
    running: dict[Future[Outcome], ShardTask] = {}
    ended: queue.SimpleQueue[Future[Outcome]] = queue.SimpleQueue()
    threads = None
    while waiting or running:
        threads_before, threads = threads, _worker_threads(client)
        if scheduler and not threads and threads_before != 0:
            log.warning(f"The scheduler {scheduler} has no workers. Waiting for one to join.")
        while waiting and len(running) < _TASKS_A_THREAD * threads + _SPARE_TASKS:
            task = waiting.popleft()
            # Wrapped, because Dask would take a dataclass apart to look for tasks inside it.
            future = client.submit(
                functools.partial(_attempt, task), key=f"shard-{task.shard}-{uuid.uuid4().hex}"
            )
            future.add_done_callback(ended.put)
            running[future] = task
        try:
            future = ended.get(timeout=_SECONDS_BETWEEN_LOOKS)
        except queue.Empty:
            continue
        yield running.pop(future), future


def _worker_threads(client: Client) -> int:
    if client.status != "running":
        raise ConnectionError(client.status)
    return int(sum(client.nthreads().values()))


def _attempt(task: ShardTask) -> Outcome:
    """Expected failures are returned: Dask would log a raised one with its task and traceback."""
    try:
        return run_task(task)
    except (DcclError, OSError) as error:
        return error


def _written(task: ShardTask, future: "Future[Outcome]") -> TaskResult:
    try:
        outcome = future.result()
    except CancelledError:
        raise
    except KilledWorker as error:
        raise CacheError(
            f"Every worker that took shard {task.shard} died, perhaps out of memory. {_RESUMES}"
        ) from error
    except Exception as error:  # whatever a worker's own libraries raise
        cause = str(error).strip().partition("\n")[0]
        raise CacheError(
            f"A worker failed on shard {task.shard}: {type(error).__name__}: {cause}\n"
            f"Workers need this version of dccl; their logs say more. {_RESUMES}"
        ) from error
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
