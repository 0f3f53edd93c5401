"""Times a step on the CPU under each way for its threads to wait, alone and beside busy processes.

python -m benchmarks.waiting
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch

from benchmarks import workload
from benchmarks.figures import keep
from benchmarks.speed.building import built_cache
from benchmarks.speed.steps import OurStep, seconds_a_call
from featcache.device.allocator import keep_freed_memory
from featcache.device.waiting import BRIEF_SPIN, USERS_CHOICES, cores_are_shared
from featcache.settings import BuildSettings
from trainer.config.settings import TrainSettings

LOOKS = 40
WAYS = {
    "one thread": {"OMP_NUM_THREADS": "1"},
    "OpenMP's default": {},
    "passive": {"OMP_WAIT_POLICY": "PASSIVE"},
    "brief spin": BRIEF_SPIN,
}


@functools.cache
def _step(settings: TrainSettings) -> OurStep:
    keep_freed_memory()
    return OurStep(settings)


def time_steps(settings: TrainSettings, count: int) -> float:
    return seconds_a_call(_step(settings), count, torch.device("cpu"))


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def measure(settings: TrainSettings, ways: dict[str, dict[str, str]], rounds: int, count: int):
    """Each way has a process, since OpenMP reads its variables once. They take turns."""
    with ExitStack() as stack:
        processes = {}
        for way, variables in ways.items():
            with mock.patch.dict(os.environ, variables):
                processes[way] = stack.enter_context(workload.new_process())
                processes[way].submit(time_steps, settings, 2).result()

        def one_round() -> dict[str, float]:
            return {
                way: processes[way].submit(time_steps, settings, count).result() for way in ways
            }

        quiet = [one_round() for _ in range(rounds)]
        time.sleep(1)  # the last threads stop spinning
        quiet_seen = sum(cores_are_shared() for _ in range(LOOKS))
        with busy_processes(len(os.sched_getaffinity(0))):
            shared = [one_round() for _ in range(rounds)]
            shared_seen = sum(cores_are_shared() for _ in range(LOOKS))
    return {
        "share_of_brief_spins_chosen": {"quiet": quiet_seen / LOOKS, "shared": shared_seen / LOOKS},
        "quiet_over_default": _ratios(quiet, "OpenMP's default"),
        "shared_over_one_thread": _ratios(shared, "one thread"),
        "quiet_rounds": quiet,
        "shared_rounds": shared,
    }


def _ratios(rounds: list[dict[str, float]], base: str) -> dict[str, float]:
    return {way: statistics.median(row[way] / row[base] for row in rounds) for way in rounds[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--image-size", type=int, nargs="+", default=[112])
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1, help="in a round")
    parser.add_argument("--spins", nargs="*", default=[], help="further values of GOMP_SPINCOUNT")
    options = parser.parse_args()
    for name in (*USERS_CHOICES, "OMP_NUM_THREADS"):
        os.environ.pop(name, None)
    ways = WAYS | {f"{spins} spins": {"GOMP_SPINCOUNT": spins} for spins in options.spins}
    figures = {"settings": vars(options)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        images = workload.write_synthetic_images(folder / "images", 112)
        weights = workload.write_random_weights(options.backbone, folder / "w.safetensors")
        for size in options.image_size:
            shared = {"backbone": options.backbone, "image_size": size, "device": "cpu"}
            cache = built_cache(
                BuildSettings(dataset=images, weights=weights, cache_dir=folder, views=1, **shared)
            )
            settings = TrainSettings(cache=cache, batch_size=options.batch_size, steps=50, **shared)
            figures[f"{size} px"] = measure(settings, ways, options.rounds, options.steps)
    keep("waiting", figures)


if __name__ == "__main__":
    main()
