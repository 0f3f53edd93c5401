"""Whole runs, from the settings to the test accuracy. Each belongs in a new process."""

import dataclasses
import time

import torch

from benchmarks.figures import peak_memory
from benchmarks.speed.plain import plain_run
from benchmarks.speed.steps import first_split
from trainer.experiment import prepare
from trainer.training import train


def time_our_run(settings):
    started = time.perf_counter()
    (result,) = train(settings)
    return _figures(started, result["steps_run"]) | {"seconds_a_step": result["seconds_per_step"]}


def time_plain_run(settings):
    experiment = prepare(dataclasses.replace(settings, cache=None))
    assert experiment.pretrained  # loaded here only for its shapes, so off the clock
    started = time.perf_counter()
    plain_run(experiment, first_split(experiment))
    return _figures(started, settings.steps)


def _figures(started, steps):
    return {
        "steps": steps,
        "seconds": time.perf_counter() - started,
        "peak_host_bytes": peak_memory(),
        "peak_gpu_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else None,
    }
