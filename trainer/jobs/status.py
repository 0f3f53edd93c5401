"""Where each job and run in a folder stands, from its files alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from featcache.errors import DcclError
from trainer.jobs.job import Job, Outcome, State
from trainer.jobs.locks import is_held
from trainer.runs.folder import Record, RunError, RunFolder

_RESUMES = "The same command resumes."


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
    algorithm: str | None = None
    test_domain: str | None = None
    seed: int | None = None
    step: int | None = None  # of the last validation
    steps: int | None = None
    val_accuracy: float | None = None
    test_accuracy: float | None = None


def survey(folder: Path) -> list[Standing]:
    return [standing(job) for job in jobs_at(folder)]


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


def standing(job: Job) -> Standing:
    known: Record = {
        "name": job.name,
        "kind": "run" if job.run else "cache",
        "log": str(job.log) if job.log.is_file() else None,
    }
    try:
        order = job.read_order() if job.is_recorded else {}
        state, detail = _state(job, order)
        facts = _run_facts(job.run, order, state) if job.run else {"path": order["makes"]}
    except RunError as error:
        return Standing(**known, state=State.FAILED, detail=str(error))
    return Standing(**known, **facts, state=state, detail=detail, label=order.get("label"))


def tally(states: Iterable[State]) -> dict[str, int]:
    counts = Counter(states)
    return {state.value: counts[state] for state in State}


def _state(job: Job, order: Record) -> Outcome:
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
    if order["keeper"] is None or is_held(Path(order["keeper"])):
        build = job.needed_build()
        return Outcome(
            State.QUEUED, "Waits for its cache." if build and not build.outcome() else ""
        )
    if order["is_durable"]:
        state = State.INTERRUPTED if job.log.is_file() else State.QUEUED
        return Outcome(state, "Resumes when `dccl serve` starts again.")
    return Outcome(State.INTERRUPTED, _RESUMES)


def _run_facts(run: RunFolder, order: Record, state: State) -> Record:
    if state == State.FINISHED:
        record = run.read_result()
        reached = {"step": record.get("steps_run"), "test_accuracy": record["test_accuracy"]}
        reached["val_accuracy"] = record["val_accuracy"]
    else:
        record = order.get("heading") or run.read_settings()
        last, *_ = run.read_metrics()[-1:] or [{"step": 0, "val_accuracy": None}]
        reached = {"step": last["step"], "val_accuracy": last["val_accuracy"]}
    names = ("dataset", "algorithm", "test_domain", "seed", "steps")
    return {name: record.get(name) for name in names} | reached | {"path": str(run.path)}
