"""A job on a full disk waits for room, and says so where nothing more can be written."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from trainer.jobs.job import Job

NO_ROOM_CODE = os.EX_IOERR  # of a job's process

_POLL_SECONDS = 0.5
_FIRST_PAUSE_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 600
_NOTICEABLE = (2**20, 16)  # bytes, and files


def lack(job: Job) -> str:
    """What a queued job lacks, or nothing. Its mark may not have fitted, so the disk is asked."""
    if job.no_room.exists() or not all(_room([job.path])):
        return "Waits for room on the disk, or within the quota, and then goes on by itself."
    return ""


def wait_for_room(job: Job, failures: int, is_called_off: Callable[[], bool]) -> None:
    """Until space is freed. A quota does not show as space, so also for ever longer pauses."""
    places = _places(job)
    pause = min(_FIRST_PAUSE_SECONDS * 2**failures, _LONGEST_PAUSE_SECONDS)
    deadline, before = time.monotonic() + pause, _room(places)
    with suppress(OSError):
        job.no_room.touch()
    while time.monotonic() < deadline and not is_called_off():
        gains = zip(_room(places), before, _NOTICEABLE, strict=True)
        if any(now - then >= enough for now, then, enough in gains):
            return
        time.sleep(_POLL_SECONDS)


def no_room(job: Job) -> str:
    places = " or ".join(map(str, _places(job)))
    return f"There is no more room for {places}: the disk, or your quota, is full."


def _places(job: Job) -> list[Path]:
    """Where it writes: its folder of runs, and that of the caches if it has one to build."""
    build = job.needed_build() if job.run else job
    cache = build.read_order().get("makes") if build and not build.outcome() else None
    return [job.path.parents[1], *([Path(cache).parent] if cache else [])]


def _room(places: Iterable[Path]) -> tuple[int, int]:
    """How many more bytes and files fit. Some file systems state no limits."""
    disks = [os.statvfs(next(filter(Path.exists, [one, *one.parents]))) for one in places]
    return (
        sum(disk.f_bavail * disk.f_frsize if disk.f_blocks else 1 for disk in disks),
        sum(disk.f_favail if disk.f_files else 1 for disk in disks),
    )
