"""How torch's threads wait for each other. It holds for a process, so only commands set it."""

import os

USERS_CHOICES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
BRIEF_SPIN = {"GOMP_SPINCOUNT": "1000"}


def spin_briefly() -> None:
    """By default a thread spins for milliseconds, on the core that the one it waits for needs.

    OpenMP reads this when torch is imported. Processes that we start inherit it.
    """
    if not any(os.environ.get(name) for name in USERS_CHOICES):
        os.environ.update(BRIEF_SPIN)
