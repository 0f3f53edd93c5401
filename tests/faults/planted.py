"""Bugs that the fault benchmark must find."""

from contextlib import contextmanager
from unittest.mock import patch


def checkpoints_ignored():
    return patch("trainer.engine.loop.load_checkpoint", lambda *_: None)


def leftovers_kept():
    return patch("featcache.durable._remove", lambda _: None)


def checksums_unread():
    return patch("trainer.runs.folder.RunFolder._warn_if_changed", lambda *_: None)


@contextmanager
def jobs_dropped_on_a_full_disk():
    with (
        patch("trainer.jobs.supervisor._can_wait", lambda _: False),
        patch("benchmarks.faults.service._SECONDS_TO_SETTLE", 1),
    ):
        yield
