"""Faults under `dccl serve`, which has two jobs in its queue."""

import json
import multiprocessing
import os
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from random import Random

import psutil

from benchmarks.faults.bench import RUNS, Bench, disk_use_of, results_in
from benchmarks.faults.commands import complains_of, dccl, forked
from benchmarks.faults.damage import DAMAGE
from benchmarks.faults.outcome import Detection, TrialResult
from benchmarks.faults.runs import Work
from benchmarks.faults.warm_service import WarmService, is_alive, until
from trainer.jobs.status import survey
from trainer.runs.folder import RunFolder

KILLS = ("kill_a_job", "kill_a_worker", "kill_the_service")
FAULTS = (*KILLS, "fill_the_disk", "use_up_the_inodes", *DAMAGE)

_SERVICE = Path("service")
_SECONDS_TO_SETTLE = 60


def try_fault(bench: Bench, fault: str, rng: Random) -> TrialResult:
    attempt = _killed if fault in KILLS else _damaged if fault in DAMAGE else _on_a_full_disk
    return attempt(bench, fault, rng)


def _killed(bench: Bench, fault: str, rng: Random) -> TrialResult:
    """The jobs must finish with no new submission."""
    bench.begin(_queued(bench))
    stage = rng.choice(["*/settings.json", "*/checkpoint.safetensors", "*/model.safetensors"])
    times, delay = rng.choice([1, 2]), rng.uniform(0, 0.05)
    with _service(bench) as service:
        until(lambda: len(list(RUNS.glob(stage))) + _past(stage) >= times)
        time.sleep(delay)
        until(lambda: service.jobs() or _is_settled())
        with service.suspended():  # so that no job starts again before its work is counted
            jobs = service.jobs()
            if fault == "kill_the_service":
                service.kill()
            else:
                with suppress(psutil.NoSuchProcess, ValueError):  # the last may just have ended
                    (job,) = jobs
                    (job if fault == "kill_a_job" else job.parent()).kill()
            # A job outlives its worker by a moment, in which it saves, or even finishes.
            until(lambda: not any(map(is_alive, jobs)))
            work = Work.so_far()
        is_settled = _settles()
    if fault == "kill_the_service":
        with _service(bench):
            is_settled = is_settled and _settles()
    is_done = is_settled and results_in(RUNS) == bench.results
    return work.outcome(bench, Detection.HARMLESS if is_done else Detection.SILENT, _story(service))


def _on_a_full_disk(bench: Bench, fault: str, rng: Random) -> TrialResult:
    """The service and `status` must both say so, and the jobs go on once there is room."""
    template, disk_use = _queued(bench), disk_use_of(bench, None, bench.training, RUNS.name)
    bench.begin(template)

    def is_told() -> bool:
        is_shown = any("Waits for free space" in job.detail for job in survey(RUNS))
        return is_shown and "waits for disk space" in service.messages

    with ExitStack() as stack:
        with bench.disk.with_space_for(**disk_use.too_little(fault, rng)):
            service = stack.enter_context(_service(bench))
            until(lambda: is_told() or _is_settled(), _SECONDS_TO_SETTLE)
            if results_in(RUNS) == bench.results:
                verdict = Detection.HARMLESS
            else:
                verdict = Detection.TOLD if until(is_told, 5) else Detection.SILENT
            work = Work.so_far()
        _settles()
    return work.outcome(bench, verdict, _story(service))


def _damaged(bench: Bench, fault: str, rng: Random) -> TrialResult:
    """While the service is stopped. The remedy is to submit the jobs again."""
    bench.begin(_queued(bench))
    harmed = rng.choice(sorted([*_SERVICE.rglob("*.json"), *RUNS.glob(".jobs/*/job.json")]))
    DAMAGE[fault](harmed, rng)
    with _service(bench) as service:
        is_settled = _settles()
        status = dccl("status", RUNS)
        said = status.out + status.err + service.messages
        if "Traceback" in said or not service.process.is_alive():
            verdict = Detection.UNCLEAR
        elif is_settled and (complains_of(harmed, said) or "does not have it" in said):
            verdict = Detection.TOLD
        else:
            verdict = Detection.HARMLESS if results_in(RUNS) == bench.results else Detection.SILENT
        work = Work.so_far()
        if results_in(RUNS) != bench.results:
            _submit(bench)
            _settles()
    return work.outcome(bench, verdict, f"{harmed}\n{_story(service)}")


@cache
def _queued(bench: Bench) -> Path:
    """The template of a stopped service that has taken two jobs, and begun neither."""
    names = list(bench.results)
    bench.begin()
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(RunFolder(RUNS / name).locked())
        with _service(bench) as service:
            _submit(bench)
            # The service waits for a job that is running, which these would seem to be.
            service.kill()
    assert [job.state for job in survey(RUNS)] == ["queued", "queued"]
    return bench.keep("queued")


def _service(bench: Bench) -> WarmService:
    logs = bench.disk.path.with_name("service-logs")  # which is not on the disk that fills
    return WarmService(multiprocessing.get_context("fork"), _SERVICE, logs)


def _submit(bench: Bench) -> None:
    """From a fork, as a client's threads would stay in this process."""
    forked([*bench.training, "--detach"], lambda: os.environ.update(DCCL_SERVICE=str(_SERVICE)))


def _past(stage: str) -> int:
    """A finished run has no checkpoint any more."""
    return len(list(RUNS.glob("*/result.json"))) if "checkpoint" in stage else 0


def _settles() -> bool:
    return until(_is_settled, _SECONDS_TO_SETTLE)


def _is_settled() -> bool:
    """Whether `status` promises nothing more, short of another start or submission."""
    return not any(
        job.state in ("queued", "running") and "starts again" not in job.detail
        for job in survey(RUNS)
    )


def _story(service: WarmService) -> str:
    logs = [log.read_text(errors="replace") for log in RUNS.glob(".jobs/*/log.txt")]
    states = json.dumps([(job.state, job.detail) for job in survey(RUNS)])
    return "\n".join([service.messages, states, *logs])
