"""What each stage measures. The script starts this module once for each."""

import dataclasses
import functools
import logging
import math
import statistics
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from torch._dynamo.utils import counters

from benchmarks import workload
from benchmarks.figures import gpu_memory, machine
from benchmarks.gpu.cuda_tests import run_cuda_tests
from benchmarks.gpu.inputs import Inputs
from benchmarks.gpu.options import parse
from benchmarks.gpu.paper import run_paper
from benchmarks.gpu.profiling import profile_steps
from benchmarks.gpu.record import StageRecord
from benchmarks.speed.building import time_build
from benchmarks.speed.runs import time_our_run, time_plain_run
from benchmarks.speed.steps import STEPS_A_ROUND, OurStep, data_shares, seconds_a_call, time_steps
from featcache.device.allocator import keep_freed_memory
from featcache.device.runtime import Runtime
from featcache.errors import DcclError
from featcache.progress import Advance, Display, shown_by
from trainer.config.settings import TrainSettings

# Enough to time a step with, and quick to cache.
STEP_IMAGES = 1024
STEP_FLAGS = {
    "eager": {"compile": False},
    "compiled": {"compile": True},
    "graphs": {"compile": True, "cuda_graphs": True},
}
_UNRECORDED_OPTIONS = ("stages", "out", "limit", "within", "wheels", "pieces", "work")


def tests(_: Inputs, record: StageRecord) -> None:
    run_cuda_tests(record)


def paper(inputs: Inputs, record: StageRecord) -> None:
    run_paper(inputs.options, inputs.deadline, record)


def step(inputs: Inputs, record: StageRecord) -> None:
    settings, rounds = _step_settings(inputs, record.stage), inputs.options.rounds
    _time_step_alone(settings, rounds, record)
    if not settings.compile:
        record.add(beside_others=time_steps(settings, rounds))


def profile(inputs: Inputs, record: StageRecord) -> None:
    tables = []
    for way in ("eager", "graphs" if inputs.options.cuda_graphs else "compiled"):
        figures, table = profile_steps(OurStep(_step_settings(inputs, way)))
        record.add(**{way: figures})
        tables.append(f"{way}\n{table}")
        (record.folder / "profile.txt").write_text("\n".join(tables))


def build(inputs: Inputs, record: StageRecord) -> None:
    # Apart from the caches that earlier stages left, whose shards a build would take over.
    settings = dataclasses.replace(
        inputs.build_settings(), cache_dir=inputs.scratch / "timed-cache"
    )
    record.add(**time_build(settings)[1])


def run(inputs: Inputs, record: StageRecord) -> None:
    settings = _run_settings(inputs, record.stage, inputs.options.steps)
    with shown_by(_recorded_progress(record)):
        record.add(**time_our_run(settings))


def ratio(inputs: Inputs, record: StageRecord) -> None:
    settings = _run_settings(inputs, record.stage, inputs.options.ratio_steps)
    ours = workload.in_new_process(time_our_run, settings)
    record.add(cached_run=ours)
    plain = workload.in_new_process(time_plain_run, settings)
    record.add(plain_run=plain, plain_over_cached=plain["seconds"] / ours["seconds"])


MEASURES: dict[str, Callable[[Inputs, StageRecord], None]] = {
    **{measure.__name__: measure for measure in (tests, paper, profile, build, run, ratio)},
    **dict.fromkeys(STEP_FLAGS, step),
}


def _step_settings(inputs: Inputs, way: str) -> TrainSettings:
    few = dataclasses.replace(inputs, images=min(inputs.images, STEP_IMAGES))
    return few.train_settings(**STEP_FLAGS[way])


def _run_settings(inputs: Inputs, stage: str, steps: int) -> TrainSettings:
    flags = {name: getattr(inputs.options, name) for name in ("compile", "cuda_graphs")}
    return inputs.train_settings(steps=steps, out=inputs.scratch / stage, **flags)


def _time_step_alone(settings: TrainSettings, rounds: int, record: StageRecord) -> None:
    ours = OurStep(settings)
    device = ours.spec.runtime.device
    count = STEPS_A_ROUND[device.type]
    timed = functools.partial(seconds_a_call, ours, device=device)
    record.add(first_step_seconds=timed(1))
    timed(count)  # CUDA graphs are recorded in the next few steps
    seconds = []
    for _ in range(rounds):
        seconds.append(timed(count))
        record.add(seconds_a_step=statistics.median(seconds), rounds=seconds, **gpu_memory())
    record.add(**data_shares(ours, count, device))
    if settings.compile:
        record.add(
            graph_breaks=counters["graph_break"].total(),
            cuda_graphs=ours.learner.compiler.cuda_graphs,
            cuda_graph_skips=counters["inductor"]["cudagraph_skips"],
        )


def _recorded_progress(record: StageRecord) -> Display:
    """So that a run that is out of time still tells how far it came."""

    @contextmanager
    def display(description: str, total: int | None, unit: str) -> Iterator[Advance]:
        started, done = time.perf_counter(), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if unit == "steps" and (done % 100 == 0 or done == total):
                record.add(progress={"steps": done, "seconds": time.perf_counter() - started})

        yield advance

    return display


def measure(stage: str, scratch: Path, options: Namespace, deadline: float = math.inf) -> None:
    record = StageRecord(options.out, stage)
    runtime = Runtime.choose(options.device, options.precision)
    print(f"== {stage}, on {runtime}")
    given = {
        name: value.name if isinstance(value, Path) else value
        for name, value in vars(options).items()
        if name not in _UNRECORDED_OPTIONS
    }
    record.add(machine=machine(runtime), settings=given | {"precision": runtime.precision})
    with nullcontext() if stage == "tests" else runtime.selected():
        MEASURES[stage](Inputs(options, scratch, options.images, deadline), record)


def main(stage: str, scratch: str, deadline: str, *words: str) -> None:
    keep_freed_memory()
    if stage != "tests":  # they read the messages themselves
        logging.basicConfig(format="%(message)s")
        for package in ("featcache", "trainer"):
            logging.getLogger(package).setLevel(logging.INFO)
    try:
        measure(stage, Path(scratch), parse(words), float(deadline))
    except DcclError as error:
        if error.__cause__:  # the machine may be gone before anyone can look again
            traceback.print_exception(error.__cause__)
        sys.exit(f"{stage}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
