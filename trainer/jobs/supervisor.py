"""A job's Dask task. A task cannot be stopped or given a signal, so the work is a subprocess."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, NoReturn

from distributed import Reschedule, Status, get_worker, secede

from featcache.errors import DcclError, explained, out_of_disk_space
from featcache.locks import holding
from trainer.jobs.disk_space import DISK_FULL_CODE, disk_full_message, wait_for_space
from trainer.jobs.job import Job, JobState
from trainer.runs.folder import RunBusyError

# Events under this topic reach the service and waiting commands, though no file can be written.
TROUBLE = "dccl-trouble"

_POLL_SECONDS = 0.5
_ATTEMPTS = 3


def run_job(path: str, _build: None = None) -> None:
    """Safe to repeat. The second argument makes Dask wait for the build of the job's cache."""
    job = Job(Path(path))
    for failures in itertools.count():
        try:
            _run_to_an_outcome(job)
            break
        except OSError as error:
            if not (out_of_disk_space(error) and _can_wait(job)):
                _announce(job, f"is given up. {explained(error)}")
                raise
        _announce(job, f"waits for disk space, then goes on by itself. {disk_full_message(job)}")
        wait_for_space(job, failures, lambda: bool(job.outcome()) or _is_closing())
        _leave_if_closing()


def _run_to_an_outcome(job: Job) -> None:
    """Raises where the outcome cannot be recorded, and where the job is to wait for disk space."""
    with suppress(OSError):
        job.disk_full_marker.unlink()
    if job.outcome():
        return
    try:
        if _has_its_cache(job):
            _run_alone(job)
    except (DcclError, OSError) as error:
        if not job.path.is_dir() or (out_of_disk_space(error) and _can_wait(job)):
            raise
        job.end(
            JobState.FAILED,
            disk_full_message(job) if out_of_disk_space(error) else explained(error),
        )
    outcome = job.outcome()
    if outcome and outcome.state == JobState.FAILED:
        _announce(job, f"failed. {outcome.cause}")


def _can_wait(job: Job) -> bool:
    """A command that keeps its own queue ends with the error, and can be run again."""
    with suppress(DcclError, OSError):
        queue = job.read_order().queue
        return queue is None or queue.lock is None or queue.is_durable
    return False


def _announce(job: Job, trouble: str) -> None:
    get_worker().log_event(TROUBLE, {"job": str(job.path), "text": f"{job.name} {trouble}"})


def _has_its_cache(job: Job) -> bool:
    build = job.needed_build()
    if build is None:
        return True
    # Another sweep may have asked for the build anew, with a task that is queued behind this one.
    outcome = build.outcome()
    while outcome is None:
        _run_alone(build)
        outcome = build.outcome()
    if outcome.state != JobState.FINISHED:
        job.end(outcome.state, f"Its cache was not built. {outcome.cause}".strip())
    return outcome.state == JobState.FINISHED


def _run_alone(job: Job) -> None:
    if job.is_running:
        _come_back_later(job)
    try:
        with holding(job.lock, RunBusyError()):
            is_locked_out = _attempts(job) == os.EX_TEMPFAIL
    except RunBusyError:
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
        if code == DISK_FULL_CODE and not job.outcome():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(job.path.parents[1]))
        if code == 0 and job.run is None:  # another sweep may have cleared its outcome just now
            job.end(JobState.FINISHED)
        elif 0 <= code < 128:
            job.end(JobState.FAILED, f"Its process ended with code {code}: {job.last_log_line()}")
    _leave_if_closing()
    assert code is not None
    job.end(
        JobState.FAILED,
        f"A signal ended its process {_ATTEMPTS} times ({signal.strsignal(abs(code) % 128)}). "
        "If the machine ran out of memory, lower --batch-size or use fewer workers.",
    )
    return code


def _attempt(job: Job) -> int:
    with job.log.open("a") as log:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        print(f"{now} Started by the worker {get_worker().name}", file=log, flush=True)
        with start_process(job, log) as process:
            while process.poll() is None and not (job.outcome() or _is_closing()):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
    return process.returncode


def start_process(job: Job, log: IO[str]) -> subprocess.Popen[bytes]:
    """It saves and stops when its standard input closes: at the end of a `with` block, or as this
    worker dies. A session of its own keeps a terminal's Ctrl-C from it."""
    # -P keeps the working folder off the path, where a user's own trainer.py would shadow ours.
    command = [sys.executable, "-P", "-u", "-m", "trainer.jobs.process", str(job.path)]
    variables = dict(os.environ)
    # Dask's nanny sets MKL_NUM_THREADS to 1, and torch prefers that to the user's OMP_NUM_THREADS.
    if variables.get("MKL_NUM_THREADS") == "1" and "OMP_NUM_THREADS" in variables:
        variables["MKL_NUM_THREADS"] = variables["OMP_NUM_THREADS"]
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=variables,
        start_new_session=True,
    )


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
