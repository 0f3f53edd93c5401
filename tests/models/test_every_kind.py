"""Probes, chosen domains, unlabelled images and methods that look at the batch, once trained."""

from pathlib import Path

import numpy as np
import pytest
import torch

from featcache.device.runtime import Runtime
from tests.models.loading import load
from trainer import TrainSettings, train
from trainer.models.passes import PlainPasses


def probe(cache, **flags):
    settings = {"algorithm": "probe", "test_domain": "red", "device": "cpu"} | flags
    return train(TrainSettings(cache=cache, **settings))[0]


@pytest.mark.slow
def test_a_probe_is_used_like_any_run(dccl, shared_cache, learnt, source):
    run = probe(shared_cache)
    found = dccl("evaluate", run["path"], "--json").json
    assert found["accuracy"] == run["test_accuracy"]
    # The cache keeps its embeddings in 16 bits.
    after = pytest.approx(run["calibration"]["test_error_after"], abs=0.02)
    assert found["calibration"]["error_after"] == after
    dccl("export", run["path"], "exported")
    said = dccl("predict", run["path"], source, "--json", unknown=0.2).json
    assert dccl("predict", "exported", source, "--json", unknown=0.2).json == said
    assert len(dccl("analyze", "cam", run["path"], "--json", images=1).json["images"]) == 1
    assert "Use --ensemble" in dccl("soup", run["path"], learnt["path"], fails=True).err
    made = dccl("soup", run["path"], learnt["path"], "--json", ensemble=True).json
    assert dccl("evaluate", "soup", "--json").json["accuracy"] == made["test_accuracy"]


@pytest.mark.slow
def test_several_held_out_domains_are_scored_one_by_one(dccl, trained):
    flags = {"test_domain": ("green", "red"), "algorithm": "erm"}
    runs = [trained(**flags), trained(**flags, lr=2e-3)]
    made = dccl("soup", *(run["path"] for run in runs), "--json").json
    for one in (runs[0], made):
        found = dccl("evaluate", one["path"], "--json").json
        assert found["mean_domain_accuracy"] == one["test_accuracy"]
        for domain, scores in one["test_by_domain"].items():
            assert found["by_domain"][domain]["accuracy"] == scores["accuracy"]
        assert load(one["path"]).seen.domains == {"blue"}


@pytest.mark.slow
def test_a_domain_that_a_run_left_aside_is_all_unseen(dccl, trained):
    run = trained(train_domain="blue", algorithm="erm")["path"]
    found = dccl("evaluate", run, "--json", domain="green").json
    assert (found["part"], found["images"]) == ("all", 18)
    dccl("analyze", "tsne", run, out="t.svg")
    assert "<!-- other domains -->" in Path("t.svg").read_text()
    other = trained(train_domain="green", algorithm="erm")["path"]
    assert "source domains" in dccl("soup", run, other, fails=True).err


@pytest.mark.slow
def test_unlabelled_images_are_never_scored(dccl, trained, shared_cache, source):
    flags = {"unlabelled": "bar", "algorithm": "erm"}
    plain, taught = trained(**flags), trained(**flags, teacher=shared_cache)
    made = dccl("soup", plain["path"], taught["path"], "--json").json
    dccl("export", taught["path"], "exported")
    for one in (plain, taught, made, taught | {"path": "exported"}):
        found = dccl("evaluate", one["path"], "--json", dataset=source).json
        assert (found["accuracy"], found["unknown"]) == (one["test_accuracy"], None)
    assert dccl("evaluate", taught["path"], "--json", all_images=True).json["images"] == 36
    assert [len(load(one["path"]).seen.hashes) for one in (plain, taught)] == [22, 34]
    assert load("exported").is_model_labelled
    assert made["model_labelled"] == made["runs"][1]["chosen"]
    found = dccl("analyze", "connectivity", taught["path"], "--json").json
    assert list(found["by_class"]) == ["disc", "post"]
    refused = dccl("soup", plain["path"], trained()["path"], out="other", fails=True)
    assert "--unlabelled" in refused.err


@pytest.mark.slow
def test_a_model_remembers_what_its_start_trained_on(dccl, trained, learnt):
    flags = {"train_domain": "green", "algorithm": "erm"}
    later = trained(**flags, init=learnt["path"])["path"]
    seen = load(later).seen
    assert (seen.domains, seen.hashes) == ({"blue", "green"}, load(learnt["path"]).seen.hashes)
    other = trained(**flags, init=trained(steps=2)["path"])["path"]  # of the same images
    assert "different models" in dccl("soup", later, other, fails=True).err


def test_a_context_is_a_shuffled_batch_of_one_domain():
    rows, seen = np.arange(100, 300), []

    def pixels(asked):
        return torch.tensor(asked - 100, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 2, 2, 3)

    def compute(images):
        seen.append((255 * images[:, 0, 0, 0]).round().long())
        return [seen[-1]]

    passes = PlainPasses(2, Runtime.choose("cpu", "fp32"), 1, in_context=True)
    (found,) = passes.outputs(compute, pixels, rows, rows // 250)
    assert found.tolist() == list(range(200))
    assert [len(batch) for batch in seen] == [64, 64, 22, 50]
    assert seen[0].max() > 100
    assert seen[-1].min() == 150


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["mtl", "arm", "dmg", "dson", "comen"])
def test_a_built_in_method_that_predicts_in_its_own_way_needs_no_flag(dccl, trained, algorithm):
    run = trained(algorithm=algorithm, steps=2)
    found = dccl("evaluate", run["path"], "--json").json
    assert found["accuracy"] == run["test_accuracy"]
    reported = pytest.approx(run["calibration"]["test_error_before"], abs=1e-6)
    assert found["calibration"]["error_before"] == reported
    dccl("evaluate", run["path"], all_images=True, predictions="all.csv")
    dccl("evaluate", run["path"], all_images=True, domain="red", predictions="red.csv")
    assert Path("all.csv").read_text().endswith(Path("red.csv").read_text().partition("\n")[2])


@pytest.mark.slow
def test_metareg_exports_and_the_methods_with_norms_of_their_own_are_refused(dccl, trained, source):
    run = trained(algorithm="metareg", steps=2)
    dccl("export", run["path"], "exported")
    found = dccl("evaluate", "exported", "--json", dataset=source).json
    assert found["accuracy"] == run["test_accuracy"]
    for algorithm in ("dson", "comen"):
        path = trained(algorithm=algorithm, steps=2)["path"]
        assert "predicts in its own way" in dccl("export", path, algorithm, fails=True).err
        later = trained(algorithm="erm", steps=2, init=path)
        assert dccl("evaluate", later["path"], "--json").json["accuracy"] == later["test_accuracy"]
