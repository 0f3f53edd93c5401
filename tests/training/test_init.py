"""--init: a warm start from a run or an export."""

import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.pictures import write_dataset
from trainer.engine.kept_classes import KeptClasses
from trainer.models.loader import load_model
from trainer.models.settings import UseSettings

STILL = {"lr": 1e-12, "steps": 1, "cache": None}  # so that the start shows in the result
CPU = UseSettings(device="cpu")


def classes_of(run):
    return load_model(run.folder.path, CPU).classes


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "exported"), [("erm", False), ("erm", True), ("pcl", False)])
def test_rows_are_kept_by_class_name(dccl, train, tmp_path, algorithm, exported):
    old = train(algorithm=algorithm, lr=1e-3)
    start = old.folder.path
    if exported:
        dccl("export", start, start := tmp_path / "model")
    photos = write_dataset(tmp_path / "photos", seed=1)
    for domain in photos.iterdir():
        shutil.rmtree(domain / "bar")
        (domain / "disc").rename(domain / "Disc")
    new = train(init=start, dataset=photos, algorithm=algorithm, **STILL)
    assert classes_of(new) == ["Disc", "post", "bar"]
    last = "classifier.weight" if algorithm == "erm" else "classifier.1.weight"
    for name, tensor in old.weights.items():
        if name.endswith("weight"):
            # The last row is of a class without photos, and is refitted.
            expected = tensor[[1, 2]] if name == last else tensor
            assert torch.allclose(new.weights[name][: len(expected)], expected, atol=1e-6)


@pytest.mark.slow
def test_a_class_without_photos_outlasts_fine_tuning(dccl, train, tiny, tmp_path, at_step):
    photos, fresh = (write_dataset(tmp_path / name, 10, seed) for seed, name in enumerate("ab"))
    dccl("cache", "build", dataset=photos, views=0, **tiny)
    (probe,) = dccl("probe", "--json", protocol="all-domains", device="cpu").json
    later = write_dataset(tmp_path / "later", 10, seed=2)
    for domain in later.iterdir():
        shutil.rmtree(domain / "disc")
    flags = {"dataset": later, "init": probe["path"], "cache": None, "test_domain": None}
    flags |= {"algorithm": "erm", "protocol": "all-domains", "selection": "last"}
    flags |= {"steps": 20, "eval_every": 10, "lr": 2e-4}
    new = train(**flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KeptClasses, "refit", lambda *_: None)
        drifted = train(out="drifted", **flags)
    with_refit, without = (
        dccl("evaluate", run.folder.path, "--json", dataset=fresh).json for run in (new, drifted)
    )
    assert with_refit["by_class"]["disc"]["recall"] > without["by_class"]["disc"]["recall"] + 0.2
    assert with_refit["accuracy"] > without["accuracy"]

    at_step(12, lambda: signal.raise_signal(signal.SIGINT))
    train(out="stopped", fails=True, **flags)
    assert train(out="stopped", **flags).model_bytes == new.model_bytes


@pytest.mark.slow
def test_runs_that_kept_other_classes_make_no_ensemble(dccl, train, live, tmp_path):
    photos = write_dataset(tmp_path / "photos", seed=1)
    for domain in photos.iterdir():
        shutil.rmtree(domain / "post")
    flags = {"dataset": photos, "algorithm": "erm", "steps": 1, "cache": None}
    warm, plain = train(init=train(steps=1).folder.path, **flags), train(**live | flags)
    runs = warm.folder.path, plain.folder.path
    refusal = dccl("soup", *runs, "--ensemble", out="both", fails=True).err
    assert "classes that they kept" in " ".join(refusal.split())


@pytest.mark.slow
def test_a_class_without_photos_is_still_found_after_another_is_added(dccl, train, tiny, tmp_path):
    photos, fresh = (write_dataset(tmp_path / name, 10, seed) for seed, name in enumerate("ab"))
    for gone in ("post", "bar"):
        shutil.copytree(photos, f"no_{gone}", ignore=shutil.ignore_patterns(gone))
    dccl("cache", "build", dataset="no_post", views=0, **tiny)
    (probe,) = dccl("probe", "--json", protocol="all-domains", device="cpu").json
    flags = {"algorithm": "erm", "protocol": "all-domains", "test_domain": None} | STILL
    new = train(dataset="no_bar", init=probe["path"], **flags)
    found = dccl("evaluate", new.folder.path, "--json", dataset=fresh).json["by_class"]
    assert all(found[name]["accuracy"] > 0.6 for name in ("bar", "disc", "post")), found


@pytest.mark.slow
def test_an_added_class_is_learnt_as_a_probe_learns_it(dccl, train, tiny, tmp_path):
    photos, fresh = (write_dataset(tmp_path / name, 15, seed) for seed, name in enumerate("ab"))
    fewer = shutil.copytree(photos, tmp_path / "fewer", ignore=shutil.ignore_patterns("post"))
    flags = {"algorithm": "erm", "protocol": "all-domains", "test_domain": None, "cache": None}
    old = train(dataset=fewer, **flags | tiny)
    new = train(dataset=photos, init=old.folder.path, steps=20, eval_every=5, **flags)
    dccl("cache", "build", dataset=photos, views=0, **tiny)
    (probe,) = dccl("probe", "--json", protocol="all-domains", device="cpu").json
    found, by_probe = (
        dccl("evaluate", run, "--json", dataset=fresh).json["by_class"]["post"]["accuracy"]
        for run in (new.folder.path, probe["path"])
    )
    assert found >= by_probe - 0.15 > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True])
def test_flips_jitter_and_the_unlabelled_name_are_kept(dccl, train, live, tmp_path, exported):
    photos = shutil.copytree(live["dataset"], tmp_path / "photos")
    (photos / "blue" / "post").rename(photos / "blue" / "todo")
    flags = {"dataset": photos, "cache": None, "algorithm": "erm", "steps": 1}
    chosen = {"flip": False, "augment": "none", "unlabelled": "todo"}
    start = train(**live | flags | chosen).folder.path
    if exported:
        dccl("export", start, start := tmp_path / "model")
    assert chosen.items() <= train(init=start, **flags).result["recipe"].items()
    recipe = train(init=start, flip=True, augment="standard", **flags).result["recipe"]
    assert (recipe.get("flip", True), recipe["augment"]) == (True, "standard")


@pytest.mark.slow
def test_the_same_split_validates_as_before(train, shared_cache):
    old = train(lr=1e-3)
    again = train(init=old.folder.path, lr=1e-12, steps=1)
    assert again.result["val_loss"] == pytest.approx(old.result["val_loss"], rel=1e-4)
    assert again.result["weights_hash"] == old.result["weights_hash"]  # the anchors' network
    assert "Drop --backbone" in train(init=old.folder.path, backbone="resnet18", fails=True)


def test_a_probe_is_a_start(dccl, train, shared_cache):
    flags = {"cache": shared_cache, "test_domain": "red", "split": "domainbed", "device": "cpu"}
    (probe,) = dccl("probe", "--json", **flags).json
    tuned = train(init=probe["path"], algorithm="erm", lr=1e-12, steps=1, **flags)
    assert tuned.result["val_loss"] == pytest.approx(probe["val_loss"], abs=0.02)


def test_a_probe_of_all_photos_is_fitted_anew(dccl, train, shared_cache):
    flags = {"protocol": "all-domains", "cache": shared_cache, "device": "cpu"}
    (probe,) = dccl("probe", "--json", **flags).json
    flags |= {"test_domain": None, "algorithm": "erm", "lr": 1e-12, "steps": 1}
    tuned = train(init=probe["path"], **flags)
    assert tuned.result["val_accuracy"] > 0.6
    start, model = (load_model(Path(run["path"]), CPU) for run in (probe, tuned.result))
    assert model.seen.validated <= start.seen.hashes - model.seen.hashes
    assert not torch.allclose(model.network.classifier.weight, start.network.classifier.weight)


@pytest.mark.slow
def test_a_method_keeps_the_layers_that_it_predicts_with(train):
    old = train(algorithm="mtl", lr=1e-3)
    new = train(init=old.folder.path, algorithm="mtl", lr=1e-12, steps=1)
    name = "method.of_domain.weight"
    assert torch.allclose(new.weights[name], old.weights[name], atol=1e-6)
    assert "layers of its method's own" in train(init=old.folder.path, steps=1).messages
