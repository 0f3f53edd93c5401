"""The commands beside `cache` and `train` that take a device, or read what one wrote."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

from tests.rehearsal.steps import BRIEF

pytestmark = pytest.mark.cuda


def test_evaluate_gives_the_accuracy_that_the_run_reported(on_cuda, runs):
    reported = json.loads((runs[0] / "result.json").read_text())["test_accuracy"]
    assert on_cuda("evaluate", runs[0]).json["accuracy"] == reported


def test_predict_follows_the_cpu(dccl, on_cuda, runs, images):
    words = "predict", runs[0], images / "red"
    found, on_cpu = (
        [one["probability"] for one in outcome.json]
        for outcome in (on_cuda(*words), dccl(*words, "--json", device="cpu"))
    )
    assert len(found) == 12
    assert found == pytest.approx(on_cpu, abs=0.01)


def test_no_command_computes_in_tf32(dccl, runs, cache, images, network):
    def switches():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    def note(module, inputs):
        if any(weight.is_cuda for weight in module.parameters(recurse=False)):
            seen.add(switches())

    seen, before, flags = set(), switches(), {"device": "cuda", "precision": "fp32"}
    with register_module_forward_pre_hook(note):
        dccl("cache", "build", dataset=images, views=0, **network, **flags)
        dccl("cache", "verify", cache, device="cuda")
        dccl("train", cache=cache, **BRIEF, **flags)
        dccl("predict", runs[0], images / "red", **flags)
    assert seen == {(False, False)}
    assert switches() == before == (True, False)


def test_timm_loads_the_export_of_a_run_on_the_device(dccl, runs):
    dccl("export", runs[0], "exported")
    exported = timm.create_model("local-dir:exported", pretrained=True).get_classifier().weight
    saved = safetensors.torch.load_file(runs[0] / "model.safetensors")
    assert torch.equal(exported, saved["classifier.weight"])


@pytest.mark.parametrize("kind", [[], ["--ensemble"]], ids=["weights", "ensemble"])
def test_a_soup_scores_as_it_says(on_cuda, runs, kind):
    made = on_cuda("soup", *runs, *kind).json
    assert [run["chosen"] for run in made["runs"]] == [True, True]
    assert on_cuda("evaluate", "soup").json["accuracy"] == made["test_accuracy"]


def test_connectivity_follows_the_cpu(dccl, on_cuda, runs):
    pytest.importorskip("sklearn")
    words = "analyze", "connectivity", runs[0]
    on_cpu = dccl(*words, "--json", device="cpu").json["by_class"]
    assert on_cuda(*words).json["by_class"] == pytest.approx(on_cpu, abs=0.05)


@pytest.mark.parametrize("analysis", ["tsne", "cam"])
def test_an_analysis_draws_its_picture(on_cuda, runs, analysis):
    pytest.importorskip("matplotlib")
    if analysis == "tsne":
        pytest.importorskip("sklearn")
    on_cuda("analyze", analysis, runs[0], images=6, out="picture.png")
    with Image.open("picture.png") as picture:
        darkest, lightest = picture.convert("L").getextrema()
    assert darkest < lightest


def test_a_sweep_plans_the_run_that_train_finished_on_the_device(dccl, train, cache):
    pytest.importorskip("distributed")
    finished = train(algorithm="erm").result
    Path("sweep.toml").write_text('[grid]\nalgorithm = ["erm", "dccl"]')
    flags = BRIEF | {"device": "cuda"}
    jobs = dccl("sweep", "sweep.toml", "--dry-run", "--json", cache=cache, **flags).json["jobs"]
    # The precision that the device chooses is part of a run's name.
    assert [Path(job["path"]).name == Path(finished["path"]).name for job in jobs] == [True, False]


def test_both_stages_find_the_device_unasked_as_in_the_demo(dccl, images, network):
    dccl("cache", "build", dataset=images, views=1, **network)
    results = dccl("train", "--use-cache", "--json", steps=1, batch_size=2).json
    assert [result["test_domain"] for result in results] == ["blue", "green", "red"]
    assert {result["hardware"] for result in results} == {torch.cuda.get_device_name()}
    assert {result["precision"] for result in results} in ({"bf16"}, {"fp16"})
