"""The runs of a report: finished, begun or only planned, and each of them once."""

import dataclasses
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from featcache.errors import first_few
from trainer.config.settings import TrainSettings
from trainer.jobs.job import Job
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.run import Run, State
from trainer.runs.search import grouped

log = logging.getLogger(__name__)

_LIKENESS = {True: "a copy of", False: "other scores, same settings as"}
_OF_ONE_RUN = ("teacher_hash", "model_labelled")


@dataclass(frozen=True)
class LeftOut:
    path: Path
    reason: str


@dataclass
class Inventory:
    runs: list[Run] = field(default_factory=list)
    unreadable: list[LeftOut] = field(default_factory=list)

    def add(self, folder: RunFolder, heading: Record | None = None) -> None:
        try:
            run = Run.read(folder, heading)
        except RunError as error:
            self.unreadable.append(LeftOut(folder.path, str(error)))
            return
        if run.setup["protocol"] == "all-domains":
            log.info(f"{run.path} held no domain out, so it has no place in the tables.")
        else:
            self.runs.append(run)

    def distinct(self) -> tuple[list[Run], list[LeftOut]]:
        """Of a run's copies, the furthest along counts, then the first by path: never a score.
        It takes their places in searches."""
        runs = sorted(self._completed(), key=lambda run: (list(State).index(run.state), run.path))
        copies = grouped(runs, lambda run: (run.setup_key(), run.split, run.seed))
        repeats = [
            LeftOut(run.path, f"{_LIKENESS[run.scores == first.scores]} {first.path}")
            for first, *others in copies
            for run in others
            if run.state is State.FINISHED
        ]
        kept = [
            dataclasses.replace(
                its[0],
                searches=frozenset().union(*(it.searches for it in its)),
                is_also_plain=not all(it.searches for it in its),
            )
            for its in copies
        ]
        return kept, repeats

    def _completed(self) -> Iterator[Run]:
        """A run from before its method gained an option counts as having that at its default."""
        defaults: dict[str, Record] = defaultdict(dict)
        for run in self.runs:
            for name, value in run.setup.items():
                is_option = name not in _OF_ONE_RUN and not hasattr(TrainSettings, name)
                if is_option and name not in run.departures:
                    defaults[run.setup["algorithm"]].setdefault(name, value)
        for run in self.runs:
            yield dataclasses.replace(run, setup=defaults[run.setup["algorithm"]] | run.setup)


def runs_under(directory: Path) -> Inventory:
    if not directory.is_dir():
        raise RunError(f"{directory} is not a folder. Name the folder that --out wrote runs to.")
    found = Inventory()

    def note(error: OSError) -> None:
        found.unreadable.append(LeftOut(Path(error.filename), str(error.strerror)))

    visited = set()
    for name, folders, _ in os.walk(directory, onerror=note, followlinks=True):
        path = Path(name)
        if path.resolve() in visited:
            folders.clear()
            continue
        visited.add(path.resolve())
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        if RunFolder(path).has_begun:
            found.add(RunFolder(path))
        for job in Job.all_in(path):
            try:
                if job.run and not job.run.has_begun:
                    found.add(job.run, job.read_order().get("heading"))
            except (RunError, OSError) as error:
                found.unreadable.append(LeftOut(job.path, str(error)))
    if not found.runs and found.unreadable:
        problems = [f"{folder.path}: {folder.reason}" for folder in found.unreadable]
        raise RunError(f"No run in {directory} can be read:\n{first_few(problems)}")
    if not found.runs:
        raise RunError(
            f"There are no runs in {directory} with a held-out domain. Make some with dccl train "
            "or dccl sweep."
        )
    return found
