"""Kinds of step, timed in one process and in interleaved rounds."""

import dataclasses
import functools
import statistics
import time

import torch

from benchmarks.speed.plain import PlainDccl
from benchmarks.workload import new_process
from featcache.device.allocator import keep_freed_memory
from trainer.config.resolver import resolve
from trainer.engine.assembly import assemble
from trainer.engine.selection import WeightSum

WARM_UP_ROUNDS = 2
STEPS_A_ROUND = {"cpu": 1, "cuda": 20}
UNBROKEN_STEPS = 5


class OurStep:
    """All that the loop does for a step: reading, augmenting, learning and averaging."""

    def __init__(self, settings):
        self.spec = resolve(settings)[0]
        self.learner, self.batches = assemble(self.spec)
        self.ahead = self.batches.read_ahead(range(1, 10**9))
        self.average = WeightSum(self.learner.predicting_parameters())
        self.seconds_waiting, self.seconds_rendering = [], []

    def __call__(self):
        started = time.perf_counter()
        read = next(self.ahead)
        arrived = time.perf_counter()
        batch = self.batches.render(read)
        self.seconds_waiting.append(arrived - started)
        self.seconds_rendering.append(time.perf_counter() - arrived)
        self.learner.step(batch)
        self.average.add()

    def next_batch(self):
        return self.batches.render(next(self.ahead))


@functools.cache
def _plain_step_on_noise(settings, images):
    plain, side = PlainDccl(resolve(settings)[0]), settings.image_size
    views, labels = torch.rand(2, images, 3, side, side), torch.arange(images) % 2
    return functools.partial(plain.step, *views, labels)


def take_plain_step(settings, images):
    _plain_step_on_noise(settings, images)()


def time_steps(cached_settings, rounds):
    keep_freed_memory()
    live_settings = dataclasses.replace(cached_settings, cache=None)
    cached, live = OurStep(cached_settings), OurStep(live_settings)
    plain, batch = PlainDccl(live.spec), cached.next_batch()
    views = batch.fresh[0], batch.anchored.images
    device, learner = cached.spec.runtime.device, cached.learner

    def floor():
        sum(features.embedding.sum() for features in learner.encode.each(views)).backward()
        learner.backbone.zero_grad()

    contenders = {
        "plain": lambda: plain.step(*views, batch.labels),
        "live": live,
        "cached": cached,
        "floor": floor,
    }
    count = STEPS_A_ROUND[device.type]
    with new_process() as other, cached.spec.runtime.tuned():
        if device.type == "cpu":
            # Our allocator settings hold for a whole process, so they speed up "plain" too.
            contenders["plain_alone"] = lambda: other.submit(
                take_plain_step, live_settings, len(batch.labels)
            ).result()
        every = [
            {name: seconds_a_call(step, count, device) for name, step in contenders.items()}
            for _ in range(WARM_UP_ROUNDS + rounds)
        ]
    timed = every[WARM_UP_ROUNDS:]

    def ratio(above, below):
        return statistics.median(one[above] / one[below] for one in timed)

    return {
        "images_a_step": len(batch.labels),
        "seconds": {name: statistics.median(one[name] for one in timed) for name in contenders},
        "over_cached": {name: ratio(name, "cached") for name in contenders},
        "plain_over_live": ratio("plain", "live"),
        "plain_over_floor": ratio("plain", "floor"),
        "cached_over_floor": ratio("cached", "floor"),
        **data_shares(cached, max(count, UNBROKEN_STEPS), device),
        "warm_up_rounds": every[:WARM_UP_ROUNDS],
        "rounds": timed,
    }


def data_shares(ours, count, device):
    """Of the host's time, in a row of steps, once the batches read ahead before it are used up."""
    seconds_a_call(ours, ours.batches.threads + 1, device)
    seconds = count * seconds_a_call(ours, count, device)
    return {
        "share_waiting_for_data": sum(ours.seconds_waiting[-count:]) / seconds,
        "share_augmenting": sum(ours.seconds_rendering[-count:]) / seconds,
    }


def seconds_a_call(step, count, device):
    started = time.perf_counter()
    for _ in range(count):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - started) / count
