"""Sweeps of probes and taught runs, and the caches that they build."""

from pathlib import Path

import pytest

from tests.sweeps.pretend import carry_out_here
from trainer.sweeps.definition import read_sweep
from trainer.sweeps.plan import plan_sweep

TAUGHT = """\
dataset = "shapes"
use_cache = true
test_domain = "red"
label_ratio = 0.5
w_teacher = 2
[[variant]]
name = "plain"
algorithm = "erm"
[[variant]]
name = "taught"
algorithm = "erm"
teacher_backbone = "test_resnet"
teacher_image_size = 48
teacher_weights = "{}"
[[variant]]
name = "frozen"
algorithm = "probe"
"""


@pytest.mark.slow
def test_a_teachers_cache_is_built_before_the_runs_that_it_teaches(
    dccl, shapes, tiny, brief, random_weights, sweep_file
):
    path, flags = sweep_file(TAUGHT.format(random_weights("test_resnet", 1))), tiny | brief
    listed = dccl("sweep", path, "--dry-run", "--json", **flags).json
    own, teacher = listed["caches"]
    assert (own["views"], teacher["views"]) == (4, 0)
    assert [job["settings"].get("teacher") for job in listed["jobs"]] == [
        None,
        teacher["path"],
        None,
    ]
    assert not Path("caches").exists()

    plan = carry_out_here(path, **flags)
    first, second = plan.caches
    assert [order.needs for order in plan.runs.values()] == [first.name, second.name, first.name]

    again = dccl("sweep", path, **flags)
    assert "3 of them finished already" in again.err
    marks = "taught by test_resnet, with unlabelled, model-labelled images"
    assert f"taught, {marks}" in again.out
    (table,) = dccl("report", "--json").json["tables"]
    probe, plain, taught = (row["label"] for row in table["rows"])
    assert (probe, plain) == ("frozen", "plain")
    assert taught.startswith(f"taught, {marks}")
    assert table["shared"][-1].startswith("Except for frozen: 4 steps")
    assert "damaged" not in dccl("report", format="html").out


def test_a_run_that_needs_two_builds_waits_for_both(shapes, tiny, random_weights, sweep_file):
    path = sweep_file(TAUGHT.format(random_weights("test_resnet", 1)))
    builds = plan_sweep(read_sweep(str(path), tiny), lambda: "fp32").builds()
    assert [order.needs for order in builds.values()] == [None, next(iter(builds)).name]


def test_a_teachers_size_needs_a_teacher(dccl, shapes, tiny, sweep_file):
    error = dccl("sweep", sweep_file("teacher_image_size = 48"), dataset=shapes, fails=True, **tiny)
    assert "no effect without teacher_backbone" in error.err
