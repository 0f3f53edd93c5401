"""A job's folder: what to do, its log, and how it ended.

These files are the only state that matters. A scheduler holds just their paths, so it can be lost,
and a job can be submitted twice.
"""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from featcache.locks import LOCK, is_held
from trainer.runs.folder import Record, RunError, RunFolder, read_record, write_record

_RUNS = ".jobs"
_BUILDS = ".builds"


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"


class Outcome(NamedTuple):
    state: State
    cause: str = ""


DROPPED = Outcome(State.CANCELLED, "Its method was edited. The same command runs the new one.")
_RESULT_GONE = Outcome(State.INTERRUPTED, "Its result is gone. The same command trains it again.")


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
        return [job for order in orders if not (job := cls(order.parent))._was_cleared_away()]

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
    def no_room(self) -> Path:
        """An empty file, which a full disk still takes: it is there while the job waits."""
        return self.path / "no-room"

    @property
    def is_running(self) -> bool:
        """Here or anywhere: `dccl train` may be at work in the run's folder too."""
        return is_held(self.lock) or (self.run is not None and is_held(self.run.path / LOCK))

    @property
    def is_recorded(self) -> bool:
        return (self.path / "job.json").is_file()

    def read_order(self) -> Record:
        return read_record(self.path / "job.json")

    def write_order(self, order: Record) -> None:
        """Ask for the job, anew if it has failed or was stopped."""
        write_record(self.path / "job.json", order, sealed=True)
        (self.path / "outcome.json").unlink(missing_ok=True)
        self.no_room.unlink(missing_ok=True)

    def needed_build(self) -> "Job | None":
        build = self.read_order().get("needs")
        return Job(self.path.parents[1] / _BUILDS / build) if build else None

    def outcome(self) -> Outcome | None:
        """None while there is work to do."""
        if self.run and self.run.is_finished:
            return Outcome(State.FINISHED)
        try:
            record = read_record(path := self.path / "outcome.json")
            outcome = Outcome(State(record["state"]), str(record["cause"]))
        except FileNotFoundError:
            return None
        except RunError as error:
            return Outcome(State.FAILED, str(error))
        except (KeyError, ValueError):
            return Outcome(State.FAILED, f"{path} is damaged. Submit its job again.")
        if outcome.state == State.FINISHED and self.run and not self.run.is_finished:
            return _RESULT_GONE
        return outcome

    def end(self, state: State, cause: str = "") -> None:
        """The first outcome stands, unless the job finishes. A running job stops at any."""
        if state == State.FINISHED or self.outcome() is None:
            write_record(self.path / "outcome.json", {"state": state, "cause": cause}, sealed=True)

    def last_words(self) -> str:
        """The last line of the log."""
        lines = self.log.read_text(errors="replace").splitlines() if self.log.is_file() else []
        return lines[-1] if lines else ""

    def _was_cleared_away(self) -> bool:
        """`mv runs/* elsewhere` leaves the jobs' hidden folders behind."""
        try:
            return bool(self.run and not self.run.has_begun) and self.outcome() in (
                _RESULT_GONE,
                DROPPED,
            )
        except (RunError, OSError):
            return False
