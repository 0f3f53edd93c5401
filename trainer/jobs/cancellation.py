"""Stops jobs through their folders, so that it needs no scheduler and works on any cluster."""

import fnmatch
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from featcache.errors import DcclError
from featcache.locks import is_held
from trainer.jobs.job import Job, JobState
from trainer.jobs.status import jobs_at
from trainer.runs.folder import RunError
from trainer.runs.naming import name_words

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 300


def cancel(folder: Path, patterns: Sequence[str] = ()) -> list[str]:
    """Cancel the unfinished jobs there whose names match a pattern, or all. Gives their names."""
    jobs = jobs_at(folder)
    chosen = {} if patterns else dict.fromkeys(jobs)
    for pattern in patterns:
        matches = [job for job in jobs if _matches(job, pattern)]
        if not matches:
            raise DcclError(f"No job in {folder} matches {pattern!r}. `dccl status` lists them.")
        chosen |= dict.fromkeys(matches)
    cancelled = stop([job for job in chosen if job.is_recorded], JobState.CANCELLED)
    wait_until_stopped(cancelled)
    for job in chosen:
        if job.is_running and job.outcome() != (JobState.FINISHED, ""):
            log.warning(f"{job.name} is still running. Ctrl-C stops a `dccl train`, and saves it.")
    return [job.name for job in cancelled]


def _matches(job: Job, pattern: str) -> bool:
    """A name shortens its words and drops their signs, so `erm++` is looked for in the order."""
    names = [job.name]
    with suppress(RunError, OSError):  # a plain run has no order, and a damaged one only its name
        if record := job.read_order().record:
            names.append("-".join(name_words(record["dataset"], record, record["departures"])))
    return any(pattern in name or fnmatch.fnmatchcase(name, f"*{pattern}*") for name in names)


def stop(jobs: Iterable[Job], state: JobState) -> list[Job]:
    """Give the unfinished jobs this outcome, at which those that are running save and stop."""
    unfinished = [job for job in jobs if job.outcome() is None]
    # From the back of the queue, or a worker would start each job just before it is stopped.
    for job in reversed(unfinished):
        job.end(state)
    return unfinished


def wait_until_stopped(jobs: Iterable[Job]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for job in jobs:
        while is_held(job.lock) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
