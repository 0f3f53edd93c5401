"""The time of each step, data included, taken without making the host wait for a GPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from featcache.runtime import Runtime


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
