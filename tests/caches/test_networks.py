"""Networks named by a folder, and views without flips or jitter, from a build to a run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from featcache import CachedDataset
from featcache.cache.reader import open_cache
from tests.caches.files import remedy


@pytest.fixture
def model_folder(tiny):
    folder = Path("my models/net v1.0")
    folder.mkdir(parents=True)
    shutil.copy(tiny["weights"], folder / "model.safetensors")
    own = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7], "classifier": "fc"}
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": own}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
def test_a_local_model_is_cached_trained_and_used_from_elsewhere(
    dccl, shapes, train, model_folder, monkeypatch
):
    flags = {"dataset": shapes, "backbone": f"local-dir:{model_folder}", "image_size": 16}
    built = dccl("cache", "build", "--json", views=1, device="cpu", **flags).json
    assert Path(built["path"]).parent == Path("caches")
    assert Path(built["path"]).name.startswith("shapes-net_v1-16px-k1-zarr-")
    assert open_cache(built["path"]).identity.normalization["mean"] == [0.1, 0.2, 0.3]
    run = Path(train(use_cache=True, **flags).json[0]["path"]).resolve()

    model_folder = model_folder.resolve()
    monkeypatch.chdir(shapes)
    assert "bar" in dccl("predict", run, "red/bar/000.png").out
    shutil.rmtree(model_folder)
    assert "the folder is in place" in dccl("predict", run, "red/bar/000.png", fails=True).err


def test_a_local_model_whose_weights_are_another_networks_is_refused(dccl, shapes, model_folder):
    config = model_folder / "config.json"
    config.write_text(config.read_text().replace("test_resnet", "resnet10t"))
    error = dccl("cache", "build", dataset=shapes, backbone=f"local-dir:{model_folder}", fails=True)
    assert "do not fit the network that timm makes" in error.err


@pytest.mark.slow
def test_a_runs_model_serves_as_weights(build, train, shapes, tiny):
    model = Path(
        train(dataset=shapes, algorithm="erm", **tiny).json[0]["path"], "model.safetensors"
    )
    tuned, original = (open_cache(build(views=0, weights=one)) for one in (model, tiny["weights"]))
    assert tuned.identity.weights != original.identity.weights
    np.testing.assert_allclose(tuned.embeddings([0]), original.embeddings([0]), atol=0.05)


@pytest.mark.slow
def test_a_size_that_does_not_fit_the_patches_gets_one_warning(dccl, shapes, random_weights):
    flags = {"dataset": shapes, "backbone": "test_vit3", "weights": random_weights("test_vit3")}
    for words in (["--dry-run"], []):
        warned = dccl("cache", "build", *words, views=0, image_size=40, **flags).err
        assert warned.count("never sees the last 8 px, right and below. Use 32 or 48.") == 1
    assert "never sees" not in dccl("cache", "build", views=0, image_size=32, **flags).err


@pytest.mark.slow
def test_no_flip_changes_the_flips_alone_and_is_another_cache(build):
    usual, unflipped = (open_cache(build(flip=flip)) for flip in (True, False))
    assert build() == usual.path != unflipped.path
    assert "flip" not in usual.identity.as_json()
    assert usual.views["flip"].any()
    expected = usual.views.copy()
    expected["flip"] = False
    assert np.array_equal(unflipped.views, expected)
    assert "--no-flip" in unflipped.build_command.split()


@pytest.mark.slow
@pytest.mark.parametrize("flip", [True, False])
def test_a_run_takes_only_a_cache_that_flips_as_it_does(dccl, build, train, shapes, tiny, flip):
    other = build(flip=not flip)
    flags = tiny | {"dataset": shapes, "flip": flip}
    assert "--no-flip" in train(cache=other, fails=True, **flags).err
    fitting = dccl(*remedy(train(use_cache=True, fails=True, **flags)), "--json", views=1).json
    assert fitting["flip"] == flip
    assert train(use_cache=True, **flags).json[0]["cache"]["path"] == fitting["path"]


@pytest.mark.slow
def test_without_jitter_or_flips_a_view_is_only_a_crop(build, shapes):
    image = Image.new("RGB", (40, 40), (200, 30, 90))
    image.paste((10, 220, 120), (20, 0, 40, 40))
    image.save(shapes / "blue/bar/000.png")
    data = CachedDataset(build(augment="none", flip=False, views=12, image_size=16), device="cpu")
    views = data.batch([0] * 12, views=range(12)).images * 255
    for column, colour in ((0, (200, 30, 90)), (-1, (10, 220, 120))):
        found = views[..., column].mT
        torch.testing.assert_close(found, torch.tensor(colour).float().expand_as(found))
