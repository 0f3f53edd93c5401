"""Whole runs, from the settings to the test accuracy. Each belongs in a new process."""

import dataclasses
import os
import tempfile
import time
from typing import Any
from unittest import mock

from benchmarks.figures import gpu_memory, peak_memory
from benchmarks.speed.plain import LOADER_WORKERS, plain_run
from featcache.device.allocator import keep_freed_memory
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.engine.run import train


def time_our_run(settings: TrainSettings) -> dict[str, Any]:
    keep_freed_memory()
    with (
        tempfile.TemporaryDirectory() as empty,  # compile from nothing, as a user's first run does
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=empty, TRITON_CACHE_DIR=empty),
    ):
        started = time.perf_counter()
        (result,) = train(settings)
        figures = _figures(started, result["steps_run"])
    return figures | {"seconds_a_step": result["seconds_per_step"]}


def time_plain_run(settings: TrainSettings) -> dict[str, Any]:
    spec = resolve(dataclasses.replace(settings, cache=None))[0]
    assert spec.networks.pretrained  # loaded here only for its shapes, so off the clock
    started = time.perf_counter()
    with spec.runtime.tuned():
        plain_run(spec, spec.split)
    return _figures(started, settings.steps) | {"loader_workers": LOADER_WORKERS}


def _figures(started: float, steps: int) -> dict[str, Any]:
    seconds = time.perf_counter() - started
    return {"steps": steps, "seconds": seconds, "peak_host_bytes": peak_memory(), **gpu_memory()}
