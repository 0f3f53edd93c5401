"""A job's folder: what to do, its log, and how it ended.

These files are the only state that matters. A scheduler holds just their paths, so it can be lost,
and a job can be submitted twice.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from featcache.locks import LOCK, is_held
from trainer.jobs.order import JobOrder, read_order, write_order
from trainer.runs.folder import RunError, RunFolder, read_record, write_record

_RUNS = ".jobs"
_BUILDS = ".builds"


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"


class JobOutcome(NamedTuple):
    state: JobState
    cause: str = ""


DROPPED = JobOutcome(
    JobState.CANCELLED, "Its method was edited. The same command runs the new one."
)
_RESULT_GONE = JobOutcome(
    JobState.INTERRUPTED, "Its result is gone. The same command trains it again."
)


@dataclass(frozen=True)
class Job:
    path: Path

    @classmethod
    def training(cls, run: RunFolder) -> Self:
        return cls(run.path.parent / _RUNS / run.path.name)

    @classmethod
    def building(cls, out: Path, cache: Path) -> Self:
        return cls(out / _BUILDS / cache.name)

    @classmethod
    def all_in(cls, out: Path) -> list[Self]:
        """But those that were dropped, or whose finished run has been moved or removed since."""
        orders = [
            *sorted(out.glob(f"{_BUILDS}/*/job.json")),
            *sorted(out.glob(f"{_RUNS}/*/job.json")),
        ]
        jobs = [cls(order.parent) for order in orders]
        return [job for job in jobs if not job._was_cleared_away()]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def run(self) -> RunFolder | None:
        """None for the build of a cache."""
        is_run = self.path.parent.name == _RUNS
        return RunFolder(self.path.parents[1] / self.name) if is_run else None

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def lock(self) -> Path:
        return self.path / LOCK

    @property
    def disk_full_marker(self) -> Path:
        """An empty file, which a full disk still takes: it is there while the job waits."""
        return self.path / "no-room"

    @property
    def is_running(self) -> bool:
        """Here or anywhere: `dccl train` may be at work in the run's folder too."""
        return is_held(self.lock) or (self.run is not None and is_held(self.run.path / LOCK))

    @property
    def is_recorded(self) -> bool:
        return (self.path / "job.json").is_file()

    def read_order(self) -> JobOrder:
        return read_order(self.path / "job.json")

    def write_order(self, order: JobOrder) -> None:
        """Ask for the job, anew if it has failed or was stopped."""
        write_order(self.path / "job.json", order)
        (self.path / "outcome.json").unlink(missing_ok=True)
        self.disk_full_marker.unlink(missing_ok=True)

    def needed_build(self) -> "Job | None":
        build = self.read_order().needs
        return Job(self.path.parents[1] / _BUILDS / build) if build else None

    def outcome(self) -> JobOutcome | None:
        """None while there is work to do."""
        if self.run and self.run.is_finished:
            return JobOutcome(JobState.FINISHED)
        path = self.path / "outcome.json"
        try:
            record = read_record(path)
            outcome = JobOutcome(JobState(record["state"]), str(record["cause"]))
        except FileNotFoundError:
            return None
        except RunError as error:
            return JobOutcome(JobState.FAILED, str(error))
        except (KeyError, ValueError):
            return JobOutcome(JobState.FAILED, f"{path} is damaged. Submit its job again.")
        if outcome.state == JobState.FINISHED and self.run and not self.run.is_finished:
            return _RESULT_GONE
        return outcome

    def end(self, state: JobState, cause: str = "") -> None:
        """The first outcome stands, unless the job finishes. A running job stops at any."""
        if state == JobState.FINISHED or self.outcome() is None:
            write_record(self.path / "outcome.json", {"state": state, "cause": cause}, sealed=True)

    def last_log_line(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines() if self.log.is_file() else []
        return lines[-1] if lines else ""

    def _was_cleared_away(self) -> bool:
        """`mv runs/* elsewhere` leaves the jobs' hidden folders behind."""
        try:
            if self.run is None or self.run.has_begun:
                return False
            return self.outcome() in (_RESULT_GONE, DROPPED)
        except (RunError, OSError):
            return False


def walk(
    top: Path,
    *,
    recursive: bool,
    with_soups: bool = False,
    on_error: Callable[[OSError], None] | None = None,
) -> Iterator[RunFolder | Job]:
    """The runs that have begun and the recorded jobs, in a folder or at any depth below it.

    It follows links, visits each folder once, and passes over hidden ones.
    """
    visited = set()
    for name, folders, _ in os.walk(top, onerror=on_error, followlinks=True):
        path = Path(name)
        if path.resolve() in visited:
            folders.clear()
            continue
        visited.add(path.resolve())
        if RunFolder(path).has_begun or (with_soups and RunFolder(path).is_soup):
            yield RunFolder(path)
        if recursive or path == top:
            folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
            yield from Job.all_in(path)
        else:
            folders.clear()
