"""--init: a warm start from a run or an export."""

import shutil

import pytest
import torch

from tests.pictures import write_dataset

STILL = {"lr": 1e-12, "steps": 1, "cache": None}  # so that the start shows in the result


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "exported"), [("erm", False), ("erm", True), ("pcl", False)])
def test_rows_are_kept_by_class_name(dccl, train, tmp_path, algorithm, exported):
    old = train(algorithm=algorithm, lr=1e-3)
    start = old.folder.path
    if exported:
        dccl("export", start, start := tmp_path / "model")
    photos = write_dataset(tmp_path / "photos")
    for domain in photos.iterdir():
        shutil.copytree(min(domain.iterdir()), domain / "aaa")
    new = train(init=start, dataset=photos, algorithm=algorithm, **STILL)
    last = "classifier.weight" if algorithm == "erm" else "classifier.1.weight"
    assert torch.allclose(new.weights[last][1:], old.weights[last], atol=1e-6)
    assert torch.allclose(new.weights[last][0], old.weights[last].mean(dim=0), atol=1e-6)
    for name in old.weights:
        if name.endswith("weight") and name != last:
            assert torch.allclose(new.weights[name], old.weights[name], atol=1e-6)
    assert "that now validate" in new.messages
    assert "now held out" not in new.messages


@pytest.mark.slow
def test_the_same_split_is_no_leak_and_another_is(train, shared_cache):
    old = train(lr=1e-3)
    again = train(init=old.folder.path, lr=1e-12, steps=1)
    assert again.result["val_loss"] == pytest.approx(old.result["val_loss"], rel=1e-4)
    assert again.result["weights_hash"] == old.result["weights_hash"]  # the anchors' network
    assert "flatters" not in again.messages
    other = train(init=old.folder.path, test_domain="blue", steps=1)
    assert "trained on blue, now held out" in other.messages
    assert "Drop --backbone" in train(init=old.folder.path, backbone="resnet18", fails=True)


def test_a_probe_is_a_start(dccl, train, shared_cache):
    (probe,) = dccl("probe", "--json", cache=shared_cache, test_domain="red", device="cpu").json
    tuned = train(init=probe["path"], algorithm="erm", lr=1e-12, steps=1)
    assert tuned.result["val_loss"] == pytest.approx(probe["val_loss"], abs=0.02)


def test_what_a_model_saw_passes_to_those_that_go_on_from_it(train):
    flags = {"algorithm": "erm", "steps": 1}
    first = train(test_domain=None, protocol="all-domains", **flags)
    second = train(init=first.folder.path, **flags)
    assert "trained on red, now held out" in train(init=second.folder.path, **flags).messages


@pytest.mark.slow
def test_a_method_keeps_the_layers_that_it_predicts_with(train):
    old = train(algorithm="mtl", lr=1e-3)
    new = train(init=old.folder.path, algorithm="mtl", lr=1e-12, steps=1)
    name = "method.of_domain.weight"
    assert torch.allclose(new.weights[name], old.weights[name], atol=1e-6)
    assert "layers of its method's own" in train(init=old.folder.path, steps=1).messages
