"""What the service has been asked to do, on disk, so that it can start again where it stopped."""

import logging
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from featcache.locks import LOCK
from trainer.jobs.job import Job
from trainer.runs.folder import RunError, read_record, write_record

log = logging.getLogger(__name__)

# The service's scheduler gives its folder under this key. Other schedulers have none.
METADATA_KEY = "dccl-service"


@dataclass(frozen=True)
class Backlog:
    folder: Path  # the service's

    @property
    def lock(self) -> Path:
        """Held while the service runs."""
        return self.folder / LOCK

    def add(self, jobs: list[Job]) -> None:
        path = self.folder / "backlog" / f"{time.time_ns()}-{uuid.uuid4().hex}.json"
        write_record(path, {"jobs": [str(job.path) for job in jobs]}, sealed=True)

    def jobs(self) -> list[Job]:
        """Oldest first."""
        return list(dict.fromkeys(job for jobs in self._submissions().values() for job in jobs))

    def unfinished(self) -> list[Job]:
        """The jobs that are still this service's to do. Submissions with none are forgotten."""
        left: dict[Job, None] = {}
        for path, jobs in self._submissions().items():
            waiting = [job for job in jobs if self._is_waiting(job)]
            left |= dict.fromkeys(waiting)
            if waiting:
                continue
            if any(job.is_recorded for job in jobs):
                path.unlink()
            else:  # perhaps on a disk that is not mounted yet
                log.warning(f"The jobs in {jobs[0].path.parent} are gone. Remove {path} if so.")
        return list(left)

    def _submissions(self) -> dict[Path, list[Job]]:
        found = {}
        for path in sorted(self.folder.glob("backlog/*.json")):
            try:
                found[path] = [Job(Path(job)) for job in read_record(path)["jobs"]]
            except FileNotFoundError:  # the service has just forgotten it
                continue
            except (RunError, KeyError, TypeError):
                log.warning(
                    f"{path} is damaged, so the service does not know its jobs. Remove it, and "
                    "submit again those that `dccl status` shows as interrupted."
                )
        return found

    def _is_waiting(self, job: Job) -> bool:
        try:
            if not job.path.is_dir() or job.outcome():
                return False
            job.read_order()  # a damaged one must not keep the service from starting
        except RunError as error:
            log.warning(error)
            return False
        except FileNotFoundError as error:
            log.warning(f"{error.filename} is missing. Submit its job again.")
            return False
        return True
