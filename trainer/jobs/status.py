"""The status of each job and run in a folder, from its files alone."""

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
from trainer.jobs.disk_space import waiting_note
from trainer.jobs.job import Job, JobOutcome, JobState, walk
from trainer.jobs.order import JobQueue
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.run import Run
from trainer.runs.search import candidates_among

_RESUMES = "The same command resumes."

ReadBacklog = Callable[[Path], set[Path] | None]


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    name: str
    kind: str  # "run" or "cache"
    state: JobState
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
    seen_test_domain: bool = False  # its start may have trained there
    candidate: bool = False  # of a search, so that its test accuracy is withheld


def survey(folder: Path) -> list[JobStatus]:
    return statuses_of(jobs_at(folder))


def statuses_of(jobs: Iterable[Job]) -> list[JobStatus]:
    read_backlog = functools.cache(_read_backlog)
    found = [_status_and_run(job, read_backlog) for job in jobs]
    candidates = {str(run.path) for run in candidates_among(run for _, run in found if run)}
    return [
        dataclasses.replace(status, test_accuracy=None, candidate=True)
        if status.path in candidates
        else status
        for status, _ in found
    ]


def tally(states: Iterable[JobState]) -> dict[str, int]:
    counts = Counter(states)
    return {state.value: counts[state] for state in JobState}


def jobs_at(folder: Path) -> list[Job]:
    """In a folder of runs, or of one run. A plain `dccl train` counts as a job with no order."""
    folder = folder.expanduser()
    own = Job.training(RunFolder(folder.resolve()))
    if own.is_recorded or (folder / "settings.json").is_file():
        return [own]
    if not folder.is_dir():
        raise DcclError(f"There is no folder {folder}. Name the one that --out named.")
    jobs = [
        found if isinstance(found, Job) else Job.training(found)
        for found in walk(folder, recursive=False)
        if found.path != folder
    ]
    return list(dict.fromkeys(jobs))


def _status_and_run(job: Job, read_backlog: ReadBacklog) -> tuple[JobStatus, Run | None]:
    known: Record = {
        "name": job.name,
        "kind": "run" if job.run else "cache",
        "log": str(job.log) if job.log.is_file() else None,
    }
    run, facts = None, {}
    try:
        order = job.read_order() if job.is_recorded else None
        state, detail = _state(job, order.queue if order else None, read_backlog)
        if job.run:
            run = Run.read(job.run, order.record if order else None)
            facts = _run_facts(run)
        elif order:
            facts = {"path": str(order.output)}
    except RunError as error:
        return JobStatus(**known, state=JobState.FAILED, detail=str(error)), None
    label = order.label if order else None
    return JobStatus(**known, **facts, state=state, detail=detail, label=label), run


def _state(job: Job, queue: JobQueue | None, read_backlog: ReadBacklog) -> JobOutcome:
    # In this order, a job that ends just now is never taken for one that was interrupted.
    is_running, outcome = job.is_running, job.outcome()
    if outcome and outcome.state == JobState.FINISHED:
        return outcome
    if is_running:
        return JobOutcome(
            JobState.RUNNING, "" if job.run else job.last_log_line().partition(" ")[2]
        )
    if outcome:
        return JobOutcome(outcome.state, outcome.cause or _RESUMES)
    if queue is None:
        return JobOutcome(JobState.INTERRUPTED, _RESUMES)
    backlog = read_backlog(queue.lock.parent) if queue.lock and queue.is_durable else None
    if backlog is not None and job.path.resolve() not in backlog:
        return JobOutcome(JobState.INTERRUPTED, "The service does not have it. Submit it again.")
    if queue.lock is None or is_held(queue.lock):
        build = job.needed_build()
        awaited = "Waits for its cache." if build and not build.outcome() else ""
        return JobOutcome(JobState.QUEUED, waiting_note(job) or awaited)
    if queue.is_durable:
        state = JobState.INTERRUPTED if job.log.is_file() else JobState.QUEUED
        return JobOutcome(state, "Resumes when `dccl serve` starts again.")
    return JobOutcome(JobState.INTERRUPTED, _RESUMES)


def _read_backlog(service: Path) -> set[Path] | None:
    """A submission may have failed halfway. None for a service that cannot be seen from here."""
    if not os.access(service, os.R_OK):
        return None
    return {job.path.resolve() for job in Backlog(service).jobs()}


def _run_facts(run: Run) -> Record:
    if run.is_finished:
        reached: Record = run.scores | {"step": run.record.get("steps_run")}
    else:
        lines = RunFolder(run.path).read_metrics()
        reached = lines[-1] if lines else {"step": 0}
    return {
        "path": str(run.path),
        "dataset": run.dataset,
        "source": run.source,
        "algorithm": run.algorithm,
        "test_domain": run.test_domain,
        "seed": run.seed,
        "step": reached.get("step"),
        "steps": run.steps,
        "val_accuracy": reached.get("val_accuracy"),
        "test_accuracy": reached.get("test_accuracy"),
        "seen_test_domain": bool(run.seen_test_domains),
    }
