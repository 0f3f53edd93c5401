"""Faults in `dccl train`, and in what it has left on the disk."""

import json
import shutil
import signal
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random

import safetensors

from benchmarks.faults import commands
from benchmarks.faults.bench import INTERRUPTIONS, RUNS, Bench, disk_use_of, results_in
from benchmarks.faults.commands import CommandResult, dccl
from benchmarks.faults.damage import DAMAGE
from benchmarks.faults.outcome import (
    Detection,
    Stamps,
    TrialResult,
    changed,
    leftovers,
    stamps,
    worst,
)

FAULTS = (*INTERRUPTIONS, *DAMAGE)

_VOLATILE = ("resumed_from", "seconds", "seconds_per_step", "finished_at", "path")


@dataclass(frozen=True)
class Work:
    """Finished runs, which must not be trained again, and checkpoints, which must be resumed."""

    finished: Stamps
    steps: dict[Path, int]

    @classmethod
    def so_far(cls, but: Path | None = None) -> "Work":
        done = [file.parent for file in RUNS.glob("*/result.json")]
        checkpoints = [
            file
            for file in RUNS.glob("*/checkpoint.safetensors")
            if file != but and file.parent not in done
        ]
        models = [run / "model.safetensors" for run in done if not but or run != but.parent]
        return cls(stamps(models), {file.parent: _step_of(file) for file in checkpoints})

    def outcome(self, bench: Bench, verdict: Detection, evidence: str) -> TrialResult:
        resumed = {run: _result_of(run).get("resumed_from") or 0 for run in self.steps}
        lost = changed(self.finished) + sum(resumed[run] < self.steps[run] for run in resumed)
        spare = [*leftovers(Path()), *RUNS.glob("*/checkpoint.safetensors")]
        is_repaired = results_in(RUNS) == bench.results and not spare
        kept = len(self.finished) + len(self.steps) - lost
        return TrialResult(verdict, kept, lost, is_repaired, f"{evidence}\nleft: {spare}")


def try_fault(bench: Bench, fault: str, rng: Random) -> TrialResult:
    return (_damaged if fault in DAMAGE else _interrupted)(bench, fault, rng)


def _interrupted(bench: Bench, fault: str, rng: Random) -> TrialResult:
    right, disk_use = bench.results, disk_use_of(bench, None, bench.training, RUNS.name)
    bench.begin()
    verdict, evidence = bench.interrupt(fault, bench.training, disk_use, rng)
    found = results_in(RUNS)
    states = [job["state"] for job in _jobs(dccl("status", "--json", RUNS))]
    is_honest = (
        all(result == right[name] for name, result in found.items())
        and (verdict != Detection.HARMLESS or found == right)
        and states.count("finished") == len(found)
        and set(states) <= {"finished", "interrupted"}
    )
    work = Work.so_far()
    evidence += dccl(*bench.training).err
    return work.outcome(bench, verdict if is_honest else Detection.SILENT, evidence)


def _damaged(bench: Bench, fault: str, rng: Random) -> TrialResult:
    template, right = _half_done(bench)
    bench.begin(template)
    files = [*RUNS.glob("*/*.json*"), *RUNS.glob("*/checkpoint.safetensors")]
    harmed = rng.choice(sorted(files))
    work = Work.so_far(but=harmed)
    DAMAGE[fault](harmed, rng)

    status, training = dccl("status", "--json", RUNS), dccl(*bench.training)
    shown = {job["name"]: job for job in _jobs(status) if job["state"] == "finished"}
    is_shown_right = status.code == 0 and all(
        job[score] == right[name][score]
        for name, job in shown.items()
        for score in ("val_accuracy", "test_accuracy", "seed", "steps", "test_domain")
    )
    verdict = worst(
        detection_of(status, harmed, is_shown_right),
        detection_of(training, harmed, training.code == 0 and _without_timing(training) == right),
    )
    if training.complains_of(harmed) and harmed.name != "checkpoint.safetensors":
        harmed.unlink(missing_ok=True)  # the remedies, mildest first
        if dccl(*bench.training).complains_of(harmed):
            shutil.rmtree(harmed.parent)
            dccl(*bench.training)
    return work.outcome(bench, verdict, f"{harmed}\n{status.err}{training.err}")


def detection_of(answer: CommandResult, harmed: Path, is_right: bool) -> Detection:
    if answer.code is None:
        return Detection.UNCLEAR
    if answer.complains_of(harmed):
        return Detection.TOLD
    if is_right:
        return Detection.HARMLESS
    return Detection.UNCLEAR if answer.code else Detection.SILENT


@cache
def _half_done(bench: Bench) -> tuple[Path, dict[str, dict[str, object]]]:
    """A template with one run finished and one stopped, and the results that they come to."""

    def stop_the_second_run(event: str, arguments: tuple[object, ...]) -> None:
        is_saving = event == "os.rename" and str(arguments[1]).endswith("checkpoint.safetensors")
        if is_saving and any(RUNS.glob("*/result.json")):
            signal.raise_signal(signal.SIGTERM)

    bench.begin(bench.finished)
    right = _without_timing(commands.succeeding(*bench.training))
    bench.begin()
    commands.forked(bench.training, lambda: commands.on_each_change(stop_the_second_run))
    work = Work.so_far()
    assert len(work.finished) == len(work.steps) == 1
    return bench.keep("half-done"), right


def _jobs(status: CommandResult) -> list[dict[str, object]]:
    return json.loads(status.out)["jobs"] if status.code == 0 else []


def _without_timing(training: CommandResult) -> dict[str, dict[str, object]]:
    return {
        Path(result["path"]).name: {key: result[key] for key in result if key not in _VOLATILE}
        for result in json.loads(training.out)
    }


def _result_of(run: Path) -> dict[str, int]:
    file = run / "result.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def _step_of(checkpoint: Path) -> int:
    with safetensors.safe_open(checkpoint, "pt") as file:
        return json.loads(file.metadata()["state"])["progress"]["step"]
