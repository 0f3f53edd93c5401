"""The time of each step, data included, taken without making the host wait for a GPU."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from featcache.device.runtime import Runtime

log = logging.getLogger(__name__)

_TOLERATED_SHARE_WAITING = 0.1
_TOLERATED_SECONDS_WAITING = 2


class StepTimer:
    def __init__(self, runtime: Runtime) -> None:
        self._on_cuda = runtime.is_cuda
        self._seconds: list[float] = []
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def step(self) -> Iterator[None]:
        if self._on_cuda:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            self._events.append((start, end))
        else:
            started = time.perf_counter()
            yield
            self._seconds.append(time.perf_counter() - started)

    def take(self) -> list[float]:
        """The seconds of each step since the last call. This one does wait."""
        for start, end in self._events:
            end.synchronize()
            self._seconds.append(start.elapsed_time(end) / 1000)
        seconds, self._seconds, self._events = self._seconds, [], []
        return seconds


class DataWatch:
    """Warns, once, of steps that wait for their data. On a GPU it is the GPU's wait that counts."""

    def __init__(self, runtime: Runtime, remedy: str) -> None:
        self._timer = StepTimer(runtime)
        self.waiting = self._timer.step
        self._remedy = remedy
        self._steps = 0
        self._waited = self._seconds = 0.0
        self._has_warned = False

    def review(self, step_seconds: list[float]) -> None:
        for waited, seconds in zip(self._timer.take(), step_seconds, strict=True):
            if self._steps:  # nothing is read ahead of the first step, which also compiles
                self._waited += waited
                self._seconds += seconds
            self._steps += 1
        tolerated = max(_TOLERATED_SECONDS_WAITING, _TOLERATED_SHARE_WAITING * self._seconds)
        if self._waited > tolerated and not self._has_warned:
            self._has_warned = True
            share = self._waited / self._seconds
            log.warning(f"Steps spend {share:.0%} of their time waiting for data. {self._remedy}")
