"""A few of the fault benchmark's trials, and that its checks can fail."""

import pytest

from benchmarks.faults.bench import INTERRUPTIONS
from benchmarks.faults.trials import NoDiskError, trials
from tests.caches.processes import warm_forkserver
from tests.faults import planted

pytestmark = pytest.mark.slow

QUICK = {
    "runs": [*INTERRUPTIONS, "flip_a_bit", "truncate"],
    "reports": ["kill_in_a_write", "fill_the_disk", "flip_a_bit"],
    "exports": ["kill", "kill_in_a_write", "fill_the_disk", "flip_a_bit"],
    "service": ["kill_the_service", "fill_the_disk", "use_up_the_inodes", "truncate"],
}


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    try:
        with trials(warm_forkserver(), tmp_path_factory.mktemp("faults")) as trial:
            yield trial
    except NoDiskError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("subject", "fault"), [(subject, fault) for subject in QUICK for fault in QUICK[subject]]
)
def test_a_fault_is_not_silent_and_loses_no_work(trial, subject, fault):
    outcome = trial(subject, fault, 0)
    assert outcome.is_good, outcome


@pytest.mark.parametrize(
    ("bug", "subject", "fault", "shows"),
    [
        (planted.checkpoints_ignored, "runs", "delete", lambda one: one.lost),
        (planted.leftovers_kept, "runs", "kill_in_a_write", lambda one: not one.is_repaired),
        (planted.checksums_unread, "reports", "flip_a_bit", lambda one: one.verdict == "silent"),
        (
            planted.jobs_dropped_on_a_full_disk,
            "service",
            "fill_the_disk",
            lambda one: not one.is_good,
        ),
    ],
)
def test_the_benchmark_finds_a_planted_bug(trial, bug, subject, fault, shows):
    assert any(shows(trial(subject, fault, seed, bug)) for seed in range(60))
