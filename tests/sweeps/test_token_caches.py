"""Sweeps that tune the last blocks, and the caches of tokens that they build and share."""

import pytest

from tests.sweeps.pretend import carry_out_here

GRID = """\
dataset = "shapes"
use_cache = true
test_domain = "red"
views = 2
[grid]
tune_last = [1, 2]
algorithm = ["probe", "swad"]
"""


@pytest.fixture
def vit(tiny, random_weights):
    return tiny | {"backbone": "test_vit", "weights": random_weights("test_vit")}


def caches_by_label(plan):
    return {job["label"]: job["settings"].get("cache") for job in plan["jobs"]}


def test_the_preset_large_builds_one_cache(dccl, shapes, vit):
    plan = dccl("sweep", "large", "--dry-run", "--json", dataset=shapes, seed=0, **vit).json
    (cache,) = plan["caches"]
    shared = dict.fromkeys(["Probe", "Last blocks", "DCCL on the last blocks"], cache["path"])
    assert caches_by_label(plan) == shared | {"LoRA": None}


@pytest.mark.slow
def test_a_grid_builds_a_cache_for_each_cut(dccl, shapes, vit, brief, sweep_file):
    flags = vit | brief | {"steps": 1, "probe_init": False}
    plan = carry_out_here(sweep_file(GRID), **flags)
    assert [needed.cache.identity.tune_last for needed in plan.caches.values()] == [1, 2]
    assert len(plan.runs) == 3
    again = dccl("sweep", sweep_file(GRID), "--dry-run", "--json", **flags).json
    assert [cache["existed"] for cache in again["caches"]] == [True, True]

    # A row of the whole network keeps away from them, unless one is named.
    whole = sweep_file('dataset = "shapes"\nuse_cache = true\ntest_domain = "red"')
    (cache,) = dccl("sweep", whole, "--dry-run", "--json", **flags).json["caches"]
    assert not cache["existed"]
    (order,) = carry_out_here(whole, cache=next(iter(plan.caches)), **flags).runs.values()
    assert order.record["recipe"]["tune_last"] == 1
