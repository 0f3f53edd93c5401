"""A soup records of each test domain what a run does."""

import pytest


@pytest.mark.slow
def test_a_soup_has_the_calibration_error_of_each_test_domain(dccl, shared_cache, brief):
    flags = brief | {"cache": shared_cache, "algorithm": "erm", "train_domain": "blue"}
    paths = [dccl("train", "--json", lr=lr, **flags).json[0]["path"] for lr in (1e-3, 1e-4)]
    dccl("soup", *paths, "--uniform", out="runs/soup")
    (table,) = dccl("report", "--json", metric="calibration-error").json["tables"]
    found = dccl("evaluate", "runs/soup", "--json", domain="red").json
    assert table["rows"][-1]["domains"]["red"]["mean"] == pytest.approx(
        found["calibration"]["error_after"], abs=1e-6
    )
