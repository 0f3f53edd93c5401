import os

import pytest

from featcache.device.prefetch import loader_threads


@pytest.mark.parametrize(
    ("cores", "share", "threads"), [(1, "", 4), (16, "", 16), (99, "", 32), (64, "8", 8)]
)
def test_loader_threads_follow_this_processes_share_of_the_cores(
    monkeypatch, cores, share, threads
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", share)
    assert loader_threads() == threads
