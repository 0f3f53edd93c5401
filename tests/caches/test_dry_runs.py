from pathlib import Path

import pytest


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_the_estimate_is_the_size_that_is_then_built(dccl, shapes, tiny, random_weights, backbone):
    flags = tiny | {"dataset": shapes, "backbone": backbone, "weights": random_weights(backbone)}
    estimate = dccl("cache", "build", "--dry-run", "--json", views=2, **flags).json
    assert list(Path().iterdir()) == [Path("shapes")]
    built = dccl("cache", "build", "--json", views=2, **flags).json
    assert estimate["bytes"] == pytest.approx(built["bytes"], abs=50_000)  # the shards' headers
    assert estimate["frozen_passes"] == 54 * 3


@pytest.mark.parametrize(
    ("dataset", "passes", "pixels"), [("domainnet", 586_575 * 3, False), ("Digits", 12_000, True)]
)
def test_a_known_dataset_need_not_be_here(dccl, dataset, passes, pixels):
    flags = {"dataset": dataset, "backbone": "test_resnet"}
    estimate = dccl("cache", "build", "--dry-run", "--json", **flags).json
    assert (estimate["frozen_passes"], estimate["pixels"]) == (passes, pixels)
    assert "not here yet" in dccl("cache", "build", "--dry-run", **flags).out
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_only_a_dry_sweep_goes_on_without_weights(dccl, shapes):
    flags = {"dataset": shapes, "backbone": "resnet50t", "image_size": 32, "algorithm": "miro"}
    Path("sweep.toml").write_text("use_cache = true")  # timm has no weights for that network
    planned = dccl("sweep", "sweep.toml", "--dry-run", "--json", **flags)
    assert len(planned.json["jobs"]) == 3
    assert planned.err.count("could not be had") == 1
    assert "--weights FILE" in dccl("sweep", "sweep.toml", fails=True, **flags).err
