"""A taught step, against an untaught one and against one whose teacher runs live.

    python -m benchmarks.teacher STUDENTS_CACHE TEACHERS_CACHE

The steps take turns in one process, and are timed by its CPU time.
"""

import argparse
import dataclasses
import statistics
import time
from pathlib import Path

from torch.nn import functional as F

from benchmarks.figures import keep
from benchmarks.speed.steps import OurStep
from featcache.backbones.backbone import Frozen
from featcache.cache.freshness import network_of
from featcache.device.allocator import keep_freed_memory
from trainer import TrainSettings

ROUNDS, LIVE_ROUNDS = 12, 2


class LiveTeacherStep(OurStep):
    def __init__(self, settings):
        super().__init__(settings)
        self.teacher = Frozen(network_of(self.spec.teacher.cache), self.spec.runtime)

    def __call__(self):
        batch = self.next_batch()
        images = F.interpolate(batch.fresh[0], self.teacher.backbone.image_size, mode="bilinear")
        self.learner.step(dataclasses.replace(batch, targets=self.teacher(images).embedding))
        self.average.add()


def cpu_seconds(step):
    started = time.process_time()
    step()
    return time.process_time() - started


def ratios(settings, teacher):
    taught_settings = dataclasses.replace(settings, teacher=teacher)
    untaught, taught = OurStep(settings), OurStep(taught_settings)
    live = LiveTeacherStep(taught_settings)
    pairs = [(cpu_seconds(untaught), cpu_seconds(taught)) for _ in range(1 + ROUNDS)][1:]
    seconds = statistics.median(pair[1] for pair in pairs)
    return {
        "taught_seconds": seconds,
        "taught_over_untaught": statistics.median(after / before for before, after in pairs),
        "live_over_taught": min(cpu_seconds(live) for _ in range(LIVE_ROUNDS)) / seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("--algorithm", default="dccl")
    given = parser.parse_args()
    keep_freed_memory()
    settings = TrainSettings(
        cache=given.cache, algorithm=given.algorithm, batch_size=16, steps=300, device="cpu"
    )
    keep("teacher", {"algorithm": given.algorithm} | ratios(settings, given.teacher))
