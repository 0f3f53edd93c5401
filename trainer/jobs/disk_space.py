"""A job on a full disk waits for space, and says so where nothing more can be written."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from trainer.jobs.job import Job

DISK_FULL_CODE = os.EX_IOERR  # of a job's process

_POLL_SECONDS = 0.5
_FIRST_PAUSE_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 600
_NOTICEABLE = (2**20, 16)  # bytes, and files


def waiting_note(job: Job) -> str:
    """Empty if a queued job has space. Its marker may not have fitted, so the disk is asked."""
    if job.disk_full_marker.exists() or not all(_free_space([job.path])):
        return "Waits for free space on the disk, or within the quota, and then goes on by itself."
    return ""


def wait_for_space(job: Job, failures: int, is_called_off: Callable[[], bool]) -> None:
    """Until space is freed. A quota does not show as space, so also for ever longer pauses."""
    places = _places(job)
    pause = min(_FIRST_PAUSE_SECONDS * 2**failures, _LONGEST_PAUSE_SECONDS)
    deadline, before = time.monotonic() + pause, _free_space(places)
    with suppress(OSError):
        job.disk_full_marker.touch()
    while time.monotonic() < deadline and not is_called_off():
        gains = zip(_free_space(places), before, _NOTICEABLE, strict=True)
        if any(now - then >= enough for now, then, enough in gains):
            return
        time.sleep(_POLL_SECONDS)


def disk_full_message(job: Job) -> str:
    places = " or ".join(map(str, _places(job)))
    return f"There is no more space for {places}: the disk, or your quota, is full."


def _places(job: Job) -> list[Path]:
    """Where it writes: its folder of runs, and that of the caches if it has one to build."""
    build = job.needed_build() if job.run else job
    places = [job.path.parents[1]]
    if build and not build.outcome():
        places.append(build.read_order().output.parent)
    return places


def _free_space(places: Iterable[Path]) -> tuple[int, int]:
    """How many more bytes and files fit. Some file systems state no limits."""
    existing = [next(filter(Path.exists, [place, *place.parents])) for place in places]
    disks = [os.statvfs(path) for path in existing]
    return (
        sum(disk.f_bavail * disk.f_frsize if disk.f_blocks else 1 for disk in disks),
        sum(disk.f_favail if disk.f_files else 1 for disk in disks),
    )
