"""Every run under a folder: finished, begun or only planned, and each of them once."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainer.jobs.job import Job
from trainer.reports.run import Run, State
from trainer.runs.folder import Record, RunError, refuse_newer

log = logging.getLogger(__name__)

_SIGNS_OF_A_RUN = {"settings.json", "result.json", "metrics.jsonl"}


@dataclass(frozen=True)
class LeftOut:
    path: Path
    reason: str


@dataclass
class Findings:
    runs: list[Run] = field(default_factory=list)
    unreadable: list[LeftOut] = field(default_factory=list)
    repeats: list[LeftOut] = field(default_factory=list)


def find_runs(directory: Path) -> Findings:
    if not directory.is_dir():
        raise RunError(f"{directory} is not a folder. Name the folder that --out wrote runs to.")
    findings = Findings()
    runs = []
    for path, state, file in _records(directory, findings.unreadable):
        try:
            record = _read(file, state)
            if record.get("protocol") == "all-domains":
                log.info(f"{path} held no domain out, so it has no place in the tables.")
            else:
                runs.append(Run.from_record(record, path, state))
        except (RunError, OSError, ValueError, TypeError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            findings.unreadable.append(LeftOut(path, f"{file.name}: {reason}"))
    _keep_one_of_each(runs, findings)
    return findings


def _records(directory: Path, unreadable: list[LeftOut]) -> Iterator[tuple[Path, State, Path]]:
    """Each run's folder, its state, and the file that says most about it."""

    def note(error: OSError) -> None:
        unreadable.append(LeftOut(Path(error.filename), str(error.strerror)))

    visited = set()
    for name, folders, files in os.walk(directory, onerror=note, followlinks=True):
        path = Path(name)
        if path.resolve() in visited:
            folders.clear()
            continue
        visited.add(path.resolve())
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        if "result.json" in files:
            yield path, State.FINISHED, path / "result.json"
        elif _SIGNS_OF_A_RUN.intersection(files):
            yield path, State.UNFINISHED, path / "settings.json"
        for job in Job.all_in(path):
            if job.run and not any(os.path.lexists(job.run.path / it) for it in _SIGNS_OF_A_RUN):
                yield job.run.path, State.PLANNED, job.path / "job.json"


def _read(file: Path, state: State) -> Record:
    record = json.loads(file.read_bytes())
    if not isinstance(record, dict):
        raise ValueError("it holds no JSON object")
    refuse_newer(record.get("format_version", 0), Path("it"))
    return dict(record.get("heading", {})) if state is State.PLANNED else record


def _keep_one_of_each(runs: list[Run], findings: Findings) -> None:
    """Of the copies of a run, the furthest along counts, then the first by path: never a score."""
    kept: dict[tuple[str, str, int], Run] = {}
    for run in sorted(runs, key=lambda run: (list(State).index(run.state), run.path)):
        first = kept.setdefault((run.setup_key(), run.test_domain, run.seed), run)
        if first is run:
            findings.runs.append(run)
        elif run.state is State.FINISHED:
            kind = "a copy of" if run.scores == first.scores else "other scores, same settings as"
            findings.repeats.append(LeftOut(run.path, f"{kind} {first.path}"))
