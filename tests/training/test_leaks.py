"""What a model of ours trained on never tests or validates a run that builds on it."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from featcache.cache.build.builder import build_cache
from featcache.errors import SettingsError
from featcache.settings import BuildSettings
from tests.pictures import write_dataset
from trainer import TrainSettings, train
from trainer.config.resolver import resolve
from trainer.models.export import export
from trainer.models.loader import load_model
from trainer.models.settings import UseSettings

ONE_STEP = {"algorithm": "erm", "steps": 1, "batch_size": 2, "device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def ours(tmp_path_factory, shared_cache):
    """The folder of a run that trained on blue and green."""
    out = tmp_path_factory.mktemp("ours")
    (result,) = train(TrainSettings(cache=shared_cache, test_domain="red", out=out, **ONE_STEP))
    return Path(result["path"])


@pytest.fixture
def photos(shared_cache):
    return shared_cache.parents[1] / "shapes"


def seen_by(run):
    return load_model(Path(run), UseSettings(device="cpu")).seen.hashes


def validating(spec):
    hashes = spec.index.files["hash"]
    return {bytes(hashes[row]) for rows in spec.split.validation for row in rows}


def through(way, run, photos, tiny):
    """The settings that build on the run's model in this way."""
    weights = run / "model.safetensors"
    if way == "init":
        return {"init": run}
    if way == "weights":
        return tiny | {"weights": weights}
    if way == "anchor":
        anchor = {"anchor_backbone": "test_resnet", "anchor_weights": weights}
        return tiny | anchor | {"algorithm": "dccl"}
    if way == "folder":
        export(run, Path("exported"))
        return {"backbone": "local-dir:exported", "image_size": 32}
    moved = Path(shutil.copy(weights, "moved.safetensors"))
    cache = build_cache(BuildSettings(dataset=photos, views=0, **tiny | {"weights": moved})).path
    moved.unlink()
    return {"cache": cache} if way == "cache" else tiny | {"teacher": cache}


@pytest.mark.parametrize("way", ["init", "weights", "anchor", "folder", "cache", "teacher"])
def test_a_leak_is_refused_and_its_images_never_validate(ours, photos, tiny, way):
    flags = ONE_STEP | {"dataset": photos} | through(way, ours, photos, tiny)
    if way == "cache":
        flags = {"algorithm": "probe", "device": "cpu", "cache": flags["cache"]}
    with pytest.raises(SettingsError, match=r"of blue, green, .* safe to hold out red\.$"):
        resolve(TrainSettings(**flags))
    (spec,) = resolve(TrainSettings(**flags, test_domain="red", seed=1))
    assert validating(spec)
    assert not validating(spec) & seen_by(ours)
    assert spec.inherited.hashes == seen_by(ours)
    assert spec.record()["seen_test_domains"] == []


def test_domainbeds_split_goes_without_those_images(ours, photos, tiny):
    flags = ONE_STEP | {"dataset": photos, "test_domain": "red", "split": "domainbed", "seed": 3}
    (plain,) = resolve(TrainSettings(**flags | tiny))
    (warm,) = resolve(TrainSettings(**flags, init=ours))
    assert validating(plain) & seen_by(ours)
    assert validating(warm) == validating(plain) - seen_by(ours)


def test_domainbeds_split_keeps_its_copies_under_a_warm_start(shapes, tiny):
    for number in range(1, 6):
        shutil.copy(shapes / "blue/bar/000.png", shapes / f"blue/bar/00{number}.png")
        shutil.copy(shapes / "blue/disc/000.png", shapes / f"blue/disc/00{number}.png")
    flags = ONE_STEP | {"dataset": shapes, "test_domain": "red", "split": "domainbed"}
    (plain,) = resolve(TrainSettings(**flags | tiny))
    (first,) = train(TrainSettings(**flags | tiny))
    (warm,) = resolve(TrainSettings(**flags, init=first["path"]))
    assert validating(plain) & seen_by(first["path"])
    assert validating(warm) == validating(plain)


def test_a_training_image_saved_anew_in_the_test_domain_is_a_leak(ours, photos, tmp_path):
    grown = shutil.copytree(photos, tmp_path / "grown")
    for path in grown.glob("blue/bar/*"):
        Image.open(path).save(grown / f"red/bar/{path.stem}.bmp")
    with pytest.raises(SettingsError, match=r"of red, or on copies, .*\(red/bar/00\d\.bmp"):
        resolve(TrainSettings(dataset=grown, init=ours, test_domain="red", **ONE_STEP))


@pytest.mark.slow
def test_an_exported_probe_tells_what_its_backbone_trained_on(ours, photos, tiny):
    flags = tiny | {"weights": ours / "model.safetensors"}
    cache = build_cache(BuildSettings(dataset=photos, views=0, **flags)).path
    (probe,) = train(TrainSettings(algorithm="probe", cache=cache, test_domain="red", device="cpu"))
    export(Path(probe["path"]), Path("exported"))
    flags = ONE_STEP | {"dataset": photos, "test_domain": "red", "seed": 1}
    for way in ({"init": "exported"}, {"backbone": "local-dir:exported", "image_size": 32}):
        (spec,) = resolve(TrainSettings(**flags | way))
        assert not validating(spec) & seen_by(ours)


def test_a_domain_of_the_same_name_marks_the_score(ours, tmp_path):
    others = write_dataset(tmp_path / "others", seed=1)
    specs = resolve(TrainSettings(dataset=others, init=ours, **ONE_STEP))
    assert [spec.record()["seen_test_domains"] for spec in specs] == [["blue"], ["green"], []]


def test_what_a_model_saw_is_inherited(ours, photos, tiny, tmp_path):
    others = write_dataset(tmp_path / "others", seed=1)
    flags = ONE_STEP | tiny | {"weights": ours / "model.safetensors"}
    (child,) = train(TrainSettings(dataset=others, test_domain="red", **flags))
    with pytest.raises(SettingsError, match="test images, of green, so"):
        resolve(TrainSettings(dataset=photos, init=child["path"], test_domain="green", **ONE_STEP))


@pytest.mark.slow
def test_a_sweep_is_refused_in_planning(dccl, ours, photos):
    Path("warm.toml").write_text(f"dataset = '{photos}'\ninit = '{ours}'\nalgorithm = 'erm'")
    assert "would be false" in dccl("sweep", "warm.toml", "--dry-run", fails=True).err
