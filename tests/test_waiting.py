"""How the command's threads wait, as OpenMP itself reports it."""

import os
import re
import subprocess
import sys

import pytest

from featcache.device.waiting import BRIEF_SPIN, USERS_CHOICES


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch has another OpenMP")
@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, BRIEF_SPIN["GOMP_SPINCOUNT"]), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")],
)
def test_threads_spin_briefly_unless_the_user_chose(command_line, chosen, spins):
    variables = {name: value for name, value in os.environ.items() if name not in USERS_CHOICES}
    variables |= chosen | {"OMP_DISPLAY_ENV": "VERBOSE"}
    done = subprocess.run(
        command_line("methods"), env=variables, capture_output=True, text=True, check=True
    )
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {spins}
