"""The first seed of each of the benchmark's faults in a cache."""

import pytest

from benchmarks.faults.caches import FAULTS, prepare, try_fault
from featcache.stores import STORES
from tests.caches.processes import warm_forkserver


@pytest.fixture(scope="module", params=STORES)
def subject(request, tmp_path_factory):
    warm_forkserver()
    return prepare(tmp_path_factory.mktemp("faults"), request.param)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_never_read_silently_and_is_repaired_without_loss(subject, fault):
    outcome = try_fault(subject, fault, seed=0)
    assert outcome.is_good, outcome
