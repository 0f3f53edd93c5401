"""Finding a queued job by the user's own words, and the threads that it starts with."""

from pathlib import Path

import psutil
import pytest

from trainer.jobs.supervisor import start_process
from trainer.sweeps.definition import read_sweep
from trainer.sweeps.plan import plan_sweep


@pytest.fixture
def queued(sweep_file, shared_cache, brief):
    path = sweep_file('test_domain = "red"\n[grid]\nalgorithm = ["erm", "erm++"]')
    plan = plan_sweep(read_sweep(str(path), brief | {"cache": shared_cache}), lambda: "fp32")
    for job, order in plan.runs.items():
        job.write_order(order)
    return list(plan.runs)


@pytest.mark.parametrize("pattern", ["erm++", "shapes-erm++-red", "erm++*seed0"])
def test_a_job_is_cancelled_by_words_that_its_name_spells_otherwise(dccl, queued, pattern):
    assert dccl("cancel", "runs", pattern, "--json").json["cancelled"] == [queued[1].name]


def test_a_job_has_the_users_threads_and_not_the_nannys(queued, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    with Path("log").open("w") as log, start_process(queued[0], log) as process:
        variables = psutil.Process(process.pid).environ()
        process.kill()
    assert variables["MKL_NUM_THREADS"] == "8"
