"""Hands jobs to a cluster, and sees them to their end."""

import dataclasses
import logging
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from distributed import Client, Future, fire_and_forget

from featcache.errors import explained
from featcache.locks import holding, is_held
from featcache.progress import track
from trainer.engine.signals import StoppedError, StopRequest, deferred_signals
from trainer.jobs.backlog import METADATA_KEY, Backlog
from trainer.jobs.cancellation import stop, wait_until_stopped
from trainer.jobs.job import Job, JobState
from trainer.jobs.order import JobOrder, JobQueue
from trainer.jobs.supervisor import TROUBLE, run_job
from trainer.runs.folder import RunError

log = logging.getLogger(__name__)

Futures = dict[Job, "Future[Any]"]

_POLL_SECONDS = 0.5
_SECONDS_TO_LOCK = 60


def submit(client: Client, orders: Mapping[Job, JobOrder], out: Path, *, detach: bool) -> None:
    """Queue the jobs, builds first, and unless `detach` wait for them. Ctrl-C stops them all."""
    service = client.get_metadata(METADATA_KEY, None)
    backlog = Backlog(Path(service)) if service else None
    with deferred_signals() as request, _open_queue(backlog, out, detach) as queue:
        for job, order in orders.items():
            job.write_order(dataclasses.replace(order, queue=queue))
        if backlog:
            client.run_on_scheduler(backlog.add, list(orders))
        if backlog and not detach:
            warn_of_trouble(client, orders)
        futures = enqueue(client, orders)
        if backlog or detach:
            fire_and_forget(list(futures.values()))
        if detach:
            _wait_until_received(client)
        else:
            _follow(futures, request)
    if request.signal_number:
        log.info("Stopping. The running jobs save their state first.")
        wait_until_stopped(stop(orders, JobState.INTERRUPTED))
        raise StoppedError("Stopped, and saved. The same command resumes.", request.signal_number)
    if not detach and any(job.outcome() is None for job in orders):
        raise RunError(
            "The service has stopped. The jobs resume when it starts again."
            if backlog
            else "The scheduler has gone. The same command resumes where the jobs stopped."
        )


def warn_of_trouble(client: Client, jobs: Iterable[Job] | None = None) -> None:
    """Log what the workers report of these jobs, or of any, for as long as the client lasts."""
    paths = None if jobs is None else {str(job.path) for job in jobs}

    def warn(event: tuple[float, dict[str, str]]) -> None:
        seconds, trouble = event
        if paths is None or trouble["job"] in paths:
            log.warning(f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S} {trouble['text']}")

    client.subscribe_topic(TROUBLE, warn)


def enqueue(client: Client, jobs: Iterable[Job]) -> Futures:
    futures: Futures = {}
    for job in jobs:
        build = job.needed_build()
        futures[job] = client.submit(
            run_job,
            str(job.path),
            futures.get(build) if build else None,
            key=f"{'train' if job.run else 'build'}-{uuid.uuid4().hex}",
            fifo_timeout="0 ms",
        )
    return futures


@contextmanager
def _open_queue(backlog: Backlog | None, out: Path, detach: bool) -> Iterator[JobQueue]:
    """The service's queue, that of another scheduler, or one that ends with this command."""
    if backlog:
        yield JobQueue(backlog.lock, is_durable=True)
    elif detach:
        yield JobQueue(lock=None)
    else:
        _discard_stale_locks(out)
        lock = out / f".sweep-{uuid.uuid4().hex}.lock"
        try:
            with holding(lock):
                yield JobQueue(lock)
        finally:
            lock.unlink(missing_ok=True)


def _discard_stale_locks(out: Path) -> None:
    for lock in out.glob(".sweep-*.lock"):
        with suppress(OSError):
            if time.time() - lock.stat().st_mtime > _SECONDS_TO_LOCK and not is_held(lock):
                lock.unlink()


def _wait_until_received(client: Client) -> None:
    """Submitting does not wait for an answer. Messages keep their order, so this one follows."""
    marker = client.submit(int, key=f"received-{uuid.uuid4().hex}")
    while not marker.done() and not client.run_on_scheduler(_knows, marker.key):
        time.sleep(_POLL_SECONDS / 5)


def _knows(key: str, dask_scheduler: Any) -> bool:
    return key in dask_scheduler.tasks


def _follow(futures: Futures, request: StopRequest) -> None:
    waiting = dict(futures)
    with track("Running", len(waiting), "jobs") as advance:
        while waiting and not request.signal_number:
            time.sleep(_POLL_SECONDS)
            for job, future in list(waiting.items()):
                if future.status == "error":
                    job.end(JobState.FAILED, _why_not_run(future.exception()))
                outcome = job.outcome()
                if outcome and not job.is_running:
                    log.info(f"{outcome.state.capitalize()}: {job.name}")
                    advance(1)
                    del waiting[job]
                elif future.cancelled():  # the scheduler is gone
                    return


def _why_not_run(error: BaseException) -> str:
    cause = explained(error) if isinstance(error, OSError) else repr(error)
    return f"The cluster could not run it: {cause}"
