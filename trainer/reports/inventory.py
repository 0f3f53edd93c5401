"""The runs of a report: finished, begun or only planned, and each of them once."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from featcache.errors import first_few
from trainer.jobs.job import Job, walk
from trainer.reports.soups import read_soup, with_members
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.row_name import RowName
from trainer.runs.run import Run
from trainer.runs.search import grouped

log = logging.getLogger(__name__)

_OF_ONE_RUN = (
    "teacher_hash",
    "model_labelled",
    "split",
    "groups_hash",
    "group_by",
    "train_domains",
)


@dataclass(frozen=True)
class LeftOut:
    path: Path
    reason: str


@dataclass
class Inventory:
    runs: list[Run] = field(default_factory=list)
    soups: list[Run] = field(default_factory=list)
    unreadable: list[LeftOut] = field(default_factory=list)

    def add(self, folder: RunFolder, planned: Record | None = None) -> None:
        is_soup = folder.is_soup and not folder.has_begun
        try:
            run = read_soup(folder) if is_soup else Run.read(folder, planned)
        except RunError as error:
            self.unreadable.append(LeftOut(folder.path, str(error)))
            return
        if run.protocol == "all-domains" and "test_accuracy" not in run.scores:
            log.info(f"{run.path} held no domain out, so it has no place in the tables.")
        elif is_soup:
            self.soups.append(run)
        else:
            is_swept, name = Job.training(folder).is_recorded, self._row_name(folder)
            self.runs.append(dataclasses.replace(run, is_swept=is_swept, row_name=name))

    def _row_name(self, folder: RunFolder) -> RowName | None:
        try:
            return RowName.read(folder)
        except RunError as error:
            self.unreadable.append(LeftOut(folder.path, f"it counts without its name. {error}"))
            return None

    def add_planned(self, job: Job) -> None:
        """A run that has not begun is known only by its job's order."""
        try:
            if job.run and not job.run.has_begun:
                self.add(job.run, job.read_order().record)
        except (RunError, OSError) as error:
            self.unreadable.append(LeftOut(job.path, str(error)))

    def distinct(self) -> tuple[list[Run], list[LeftOut]]:
        """Of a run's copies, the furthest along counts, then the first by path: never a score.
        It takes their places in searches."""
        runs = sorted(self._with_default_options(), key=lambda run: (run.state.rank, run.path))
        runs += [with_members(soup, runs) for soup in self.soups]
        kept, repeats = [], []
        for copies in grouped(runs, lambda run: (run.setup_key(), run.split, run.seed)):
            first, *others = copies
            searches = frozenset().union(*(run.searches for run in copies))
            is_also_plain = not all(run.searches for run in copies)
            first = dataclasses.replace(
                first,
                is_swept=any(run.is_swept for run in copies),
                row_name=next((run.row_name for run in copies if run.row_name), None),
            )
            kept.append(dataclasses.replace(first, searches=searches, is_also_plain=is_also_plain))
            for run in others:
                if run.is_finished:
                    is_copy = run.scores == first.scores
                    likeness = "a copy of" if is_copy else "other scores, same settings as"
                    repeats.append(LeftOut(run.path, f"{likeness} {first.path}"))
        return kept, repeats

    def _with_default_options(self) -> Iterator[Run]:
        """A run from before its method gained an option counts as having that at its default."""
        defaults: dict[str, Record] = defaultdict(dict)
        for run in self.runs:
            for name, value in run.setup.items():
                if name not in _OF_ONE_RUN and name not in run.departures:
                    defaults[run.algorithm].setdefault(name, value)
        # Likewise a title, which older runs did not record.
        titles = {run.algorithm: run.title for run in self.runs if run.title}
        for run in self.runs:
            setup = defaults[run.algorithm] | run.setup
            yield dataclasses.replace(run, setup=setup, title=titles.get(run.algorithm))


def runs_under(directory: Path) -> Inventory:
    if not directory.is_dir():
        raise RunError(f"{directory} is not a folder. Name the folder that --out wrote runs to.")
    inventory = Inventory()

    def note(error: OSError) -> None:
        inventory.unreadable.append(LeftOut(Path(error.filename), str(error.strerror)))

    for found in walk(directory, recursive=True, with_soups=True, on_error=note):
        if isinstance(found, Job):
            inventory.add_planned(found)
        else:
            inventory.add(found)
    is_empty = not (inventory.runs or inventory.soups)
    if is_empty and inventory.unreadable:
        problems = [f"{folder.path}: {folder.reason}" for folder in inventory.unreadable]
        raise RunError(f"No run in {directory} can be read:\n{first_few(problems)}")
    if is_empty:
        raise RunError(
            f"There are no runs in {directory} with a held-out domain. Make some with dccl train "
            "or dccl sweep."
        )
    return inventory
