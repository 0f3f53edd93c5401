"""How the command's threads wait, as OpenMP itself reports it."""

import os
import re
import subprocess
import sys

import psutil
import pytest

from benchmarks.waiting import busy_processes
from featcache.device.waiting import BRIEF_SPIN, USERS_CHOICES, cores_are_shared

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch has another OpenMP")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, BRIEF_SPIN["GOMP_SPINCOUNT"]), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")],
)
def test_on_a_busy_machine_threads_spin_briefly_unless_the_user_chose(command_line, chosen, spins):
    variables = {name: value for name, value in os.environ.items() if name not in USERS_CHOICES}
    variables |= chosen | {"OMP_DISPLAY_ENV": "VERBOSE"}
    with busy_processes(2):
        done = subprocess.run(
            command_line("methods"), env=variables, capture_output=True, text=True, check=True
        )
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {spins}


@pytest.mark.parametrize(
    ("loads", "is_shared"),
    [([0, 20, 0], False), ([0, 100, 0], True), ([40, 60, 0], True), ([0, 0, 100], False)],
)
def test_only_the_load_on_our_own_cores_counts(monkeypatch, loads, is_shared):
    """A test cannot make the machine quiet, so the loads are given."""
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: loads)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert cores_are_shared() == is_shared
