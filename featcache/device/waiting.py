"""How torch's threads wait for each other. It holds for a process, so only commands set it."""

import os
import sys

USERS_CHOICES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
BRIEF_SPIN = {"GOMP_SPINCOUNT": "1000"}
_SECONDS_TO_WATCH = 0.05
_BUSY_PERCENT = 75  # of one core


def choose_waiting() -> None:
    """By default a thread spins for milliseconds. That is fastest on a quiet machine, but on a
    shared one it spins on the core that the thread it waits for needs.

    Fewer threads would be faster still, but then a run's rounding would follow the load.
    """
    # OpenMP reads its variables when torch is imported, and outside Linux it has others.
    if sys.platform != "linux" or "torch" in sys.modules:
        return
    if not any(os.environ.get(name) for name in USERS_CHOICES) and cores_are_shared():
        os.environ.update(BRIEF_SPIN)


def cores_are_shared() -> bool:
    import psutil

    ours = os.sched_getaffinity(0)
    loads: list[float] = psutil.cpu_percent(_SECONDS_TO_WATCH, percpu=True)
    return sum(load for core, load in enumerate(loads) if core in ours) >= _BUSY_PERCENT
