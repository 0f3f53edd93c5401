"""A job's Dask task. A task cannot be stopped or given a signal, so the work is a subprocess."""

import os
import signal
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import NoReturn

from distributed import Reschedule, Status, get_worker, secede
from filelock import FileLock, Timeout

from featcache.errors import DcclError
from trainer.jobs.job import Job, State

_POLL_SECONDS = 0.5
_ATTEMPTS = 3


def run_job(path: str, _build: None = None) -> None:
    """Safe to repeat. The second argument makes Dask wait for the build of the job's cache."""
    job = Job(Path(path))
    try:
        if job.outcome() is None and _has_its_cache(job):
            _run_alone(job)
    except (DcclError, OSError) as error:
        if not job.path.is_dir():
            raise
        job.end(State.FAILED, str(error))


def _has_its_cache(job: Job) -> bool:
    build = job.needed_build()
    if build is None:
        return True
    # Another sweep may have asked for the build anew, with a task that is queued behind this one.
    while (outcome := build.outcome()) is None:
        _run_alone(build)
    if outcome.state != State.FINISHED:
        job.end(outcome.state, f"Its cache was not built. {outcome.cause}".strip())
    return outcome.state == State.FINISHED


def _run_alone(job: Job) -> None:
    if job.is_running:
        _come_back_later(job)
    try:
        with FileLock(job.lock, timeout=1):
            is_locked_out = _attempts(job) == os.EX_TEMPFAIL
    except Timeout:
        is_locked_out = True
    if is_locked_out:
        _come_back_later(job)


def _attempts(job: Job) -> int | None:
    """Run the job until it has an outcome, again if a signal ended it. The last exit code."""
    code = None
    for _ in range(_ATTEMPTS):
        if job.outcome():
            return None
        _leave_if_closing()
        code = _attempt(job)
        if code == os.EX_TEMPFAIL:
            return code
        if code == 0 and job.run is None:  # another sweep may have cleared its outcome just now
            job.end(State.FINISHED)
        elif 0 <= code < 128:
            job.end(State.FAILED, f"Its process ended with code {code}: {job.last_words()}")
    _leave_if_closing()
    assert code is not None
    job.end(
        State.FAILED,
        f"A signal ended its process {_ATTEMPTS} times ({signal.strsignal(abs(code) % 128)}). "
        "If the machine ran out of memory, lower --batch-size or use fewer workers.",
    )
    return code


def _attempt(job: Job) -> int:
    # -P keeps the working folder off the path, where a user's own trainer.py would shadow ours.
    command = [sys.executable, "-P", "-u", "-m", "trainer.jobs.process", str(job.path)]
    with job.log.open("a") as log:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        print(f"{now} Started by the worker {get_worker().name}", file=log, flush=True)
        # The process saves and stops when its standard input closes: below, or as this worker
        # dies. A session of its own keeps a terminal's Ctrl-C from it.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        ) as process:
            while process.poll() is None and not (job.outcome() or _is_closing()):
                time.sleep(_POLL_SECONDS)
    return process.returncode


def _come_back_later(job: Job) -> NoReturn:
    """Another process is at this job. The worker takes others until that one ends."""
    secede()
    time.sleep(_POLL_SECONDS)
    while job.is_running and not _is_closing():
        time.sleep(_POLL_SECONDS)
    raise Reschedule


def _leave_if_closing() -> None:
    if _is_closing():
        raise Reschedule


def _is_closing() -> bool:
    return get_worker().status in (Status.closing, Status.closed)
