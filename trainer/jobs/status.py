"""Where each job and run in a folder stands, from its files alone."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from featcache.errors import DcclError
from featcache.locks import is_held
from trainer.jobs.backlog import Backlog
from trainer.jobs.job import Job, Outcome, State
from trainer.jobs.room import lack
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.run import Run
from trainer.runs.search import grouped, searches

_RESUMES = "The same command resumes."

Queues = Callable[[Path], set[Path] | None]


@dataclass(frozen=True, kw_only=True)
class Standing:
    name: str
    kind: str  # "run" or "cache"
    state: State
    detail: str = ""  # why it failed, what it waits for, or how far its cache is
    path: str | None = None
    log: str | None = None
    label: str | None = None  # its row in a sweep
    dataset: str | None = None
    source: str | None = None  # the dataset's folder
    algorithm: str | None = None
    test_domain: str | None = None
    seed: int | None = None
    step: int | None = None  # of the last validation
    steps: int | None = None
    val_accuracy: float | None = None
    test_accuracy: float | None = None
    candidate: bool = False  # of a search, so that its test accuracy is withheld


def survey(folder: Path) -> list[Standing]:
    return standings(jobs_at(folder))


def standings(jobs: Iterable[Job]) -> list[Standing]:
    queues = functools.cache(_queue_of)
    found = [_standing(job, queues) for job in jobs]
    pools = grouped((run for _, run in found if run), Run.setup_key)
    rivals = {str(run.path) for search in searches(pools) for pool in search for run in pool}
    return [
        dataclasses.replace(one, test_accuracy=None, candidate=True) if one.path in rivals else one
        for one, _ in found
    ]


def jobs_at(folder: Path) -> list[Job]:
    """In a folder of runs, or of one run. A plain `dccl train` counts as a job with no record."""
    folder = folder.expanduser()
    own = Job.training(RunFolder(folder.resolve()))
    if own.is_recorded or (folder / "settings.json").is_file():
        return [own]
    if not folder.is_dir():
        raise DcclError(f"There is no folder {folder}. Name the one that --out named.")
    runs = (RunFolder(path.parent) for path in sorted(folder.glob("*/settings.json")))
    return list(dict.fromkeys([*Job.all_in(folder), *map(Job.training, runs)]))


def _standing(job: Job, queues: Queues) -> tuple[Standing, Run | None]:
    known: Record = {
        "name": job.name,
        "kind": "run" if job.run else "cache",
        "log": str(job.log) if job.log.is_file() else None,
    }
    try:
        order = job.read_order() if job.is_recorded else {}
        state, detail = _state(job, order, queues)
        run = Run.read(job.run, order.get("heading")) if job.run else None
        facts = _run_facts(run) if run else {"path": order.get("makes")}
    except RunError as error:
        return Standing(**known, state=State.FAILED, detail=str(error)), None
    return Standing(**known, **facts, state=state, detail=detail, label=order.get("label")), run


def tally(states: Iterable[State]) -> dict[str, int]:
    counts = Counter(states)
    return {state.value: counts[state] for state in State}


def _state(job: Job, order: Record, queues: Queues) -> Outcome:
    # In this order, a job that ends just now is never taken for one that was interrupted.
    is_running, outcome = job.is_running, job.outcome()
    if outcome and outcome.state == State.FINISHED:
        return outcome
    if is_running:
        return Outcome(State.RUNNING, "" if job.run else job.last_words().partition(" ")[2])
    if outcome:
        return Outcome(outcome.state, outcome.cause or _RESUMES)
    if "keeper" not in order:
        return Outcome(State.INTERRUPTED, _RESUMES)
    keeper = Path(order["keeper"]) if order["keeper"] else None
    queue = queues(keeper.parent) if keeper and order.get("is_durable") else None
    if queue is not None and job.path.resolve() not in queue:
        return Outcome(State.INTERRUPTED, "The service does not have it. Submit it again.")
    if keeper is None or is_held(keeper):
        build = job.needed_build()
        awaited = "Waits for its cache." if build and not build.outcome() else ""
        return Outcome(State.QUEUED, lack(job) or awaited)
    if order.get("is_durable"):
        state = State.INTERRUPTED if job.log.is_file() else State.QUEUED
        return Outcome(state, "Resumes when `dccl serve` starts again.")
    return Outcome(State.INTERRUPTED, _RESUMES)


def _queue_of(service: Path) -> set[Path] | None:
    """A submission may have failed halfway. None for a service that cannot be seen from here."""
    if not os.access(service, os.R_OK):
        return None
    return {job.path.resolve() for job in Backlog(service).jobs()}


def _run_facts(run: Run) -> Record:
    if run.scores:
        reached: Record = run.scores | {"step": run.record.get("steps_run")}
    else:
        reached, *_ = RunFolder(run.path).read_metrics()[-1:] or [{"step": 0}]
    return (
        {name: getattr(run, name) for name in ("dataset", "source", "test_domain", "seed", "steps")}
        | {name: reached.get(name) for name in ("step", "val_accuracy", "test_accuracy")}
        | {"algorithm": run.setup["algorithm"], "path": str(run.path)}
    )
