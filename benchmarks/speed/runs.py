"""Whole runs, from the settings to the test accuracy. Each belongs in a new process."""

import dataclasses
import os
import tempfile
import time

import torch

from benchmarks.figures import peak_memory
from benchmarks.speed.plain import LOADER_WORKERS, plain_run
from benchmarks.speed.steps import first_split
from trainer.config.spec import prepare
from trainer.engine.run import train


def time_our_run(settings):
    with tempfile.TemporaryDirectory() as empty:
        if settings.compile:  # from nothing, as a user's first run does
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=empty, TRITON_CACHE_DIR=empty)
        started = time.perf_counter()
        (result,) = train(settings)
    return _figures(started, result["steps_run"]) | {"seconds_a_step": result["seconds_per_step"]}


def time_plain_run(settings):
    experiment = prepare(dataclasses.replace(settings, cache=None))
    assert experiment.pretrained  # loaded here only for its shapes, so off the clock
    torch.backends.cudnn.benchmark = True
    started = time.perf_counter()
    plain_run(experiment, first_split(experiment))
    return _figures(started, settings.steps) | {"loader_workers": LOADER_WORKERS}


def _figures(started, steps):
    figures = {
        "steps": steps,
        "seconds": time.perf_counter() - started,
        "peak_host_bytes": peak_memory(),
    }
    if torch.cuda.is_initialized():
        # The peak includes what cuDNN borrows to try its algorithms, which follows what is free.
        figures["peak_gpu_bytes"] = torch.cuda.max_memory_reserved()
        figures["steady_gpu_bytes"] = torch.cuda.memory_reserved()
    return figures
