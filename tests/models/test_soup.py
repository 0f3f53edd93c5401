import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.models.loading import load


@pytest.fixture
def twins(trained):
    """On a split whose sources validate equally many images, and on which both runs help."""
    return [trained(steps=40, eval_every=20, lr=lr, split="domainbed") for lr in (1e-3, 0.99e-3)]


def weights(folder):
    return safetensors.torch.load_file(Path(folder) / "model.safetensors")


@pytest.mark.slow
def test_a_soup_is_the_mean_of_the_runs_that_help(dccl, twins):
    made = dccl("soup", *(run["path"] for run in twins), "--json").json
    assert [one["val_accuracy"] for one in made["runs"]] == [run["val_accuracy"] for run in twins]
    assert [one["chosen"] for one in made["runs"]] == [True, True]
    first, second = (weights(run["path"]) for run in twins)
    mean = {name: ((first[name] + second[name]) / 2).to(first[name]) for name in first}
    torch.testing.assert_close(weights("soup"), mean)
    assert dccl("evaluate", "soup", "--json").json["accuracy"] == made["test_accuracy"]
    dccl("export", "soup", "exported")


def test_a_run_that_harms_validation_stays_out_whatever_its_test_score(dccl, trained, learnt):
    bad = shutil.copytree(trained(lr=0.05, algorithm="erm")["path"], Path("bad"))
    result = json.loads((bad / "result.json").read_text()) | {"test_accuracy": 1.0}
    (bad / "result.json").write_text(json.dumps(result))
    made = dccl("soup", bad, learnt["path"], "--json")
    assert [one["chosen"] for one in made.json["runs"]] == [False, True]
    assert f"{learnt['path']} alone" in made.err
    torch.testing.assert_close(weights("soup"), weights(learnt["path"]))


def test_a_soup_is_evaluated_in_the_precision_that_scored_it(dccl, trained, learnt):
    half = trained(precision="bf16")
    made = dccl("soup", half["path"], learnt["path"], "--json", precision="fp32").json
    found = dccl("evaluate", "soup", "--json").json
    assert made["precision"] == found["precision"] == "fp32"
    assert made["test_accuracy"] == found["accuracy"]


@pytest.mark.slow
def test_an_ensemble_averages_probabilities(dccl, twins, source):
    paths, images = [run["path"] for run in twins], torch.rand(3, 3, 32, 32)
    assert "ensemble" in dccl("soup", *paths, ensemble=True).out
    both, first, second = (
        load(path)(images).logits.softmax(dim=1) for path in (Path("soup"), *paths)
    )
    torch.testing.assert_close(both, (first + second) / 2)
    found, made = (
        dccl("evaluate", "soup", "--json").json,
        json.loads(Path("soup/soup.json").read_text()),
    )
    assert found["calibration"]["error_after"] == made["calibration"]["test_error_after"]
    parts = [
        dccl("evaluate", "soup", "--json", domain=d, unknown=0.5).json for d in ("blue", "green")
    ]
    assert sum(one["rejected"]["known"] for one in parts) == pytest.approx(1)
    assert "is an ensemble" in dccl("train", dataset=source, init="soup", fails=True).err
    assert "is an ensemble" in dccl("export", "soup", "out", fails=True).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"seed": 1}, "draws the split"),
        ({"test_domain": "blue"}, "held-out domain"),
        ({"algorithm": "pcl"}, "--ensemble"),
        ({}, "each named once"),
    ],
)
def test_runs_that_do_not_belong_together_are_refused(dccl, trained, flags, message):
    assert message in dccl("soup", trained()["path"], trained(**flags)["path"], fails=True).err
    assert not Path("soup").exists()


def test_a_classifier_without_a_bias_only_joins_an_ensemble(dccl, trained):
    Path("unbiased.py").write_text(
        "from trainer.methods.erm import Erm\n"
        "class Unbiased(Erm):\n"
        "    def __init__(self, recipe, sizes):\n"
        "        super().__init__(recipe, sizes)\n"
        "        self.classifier.bias = None\n"
    )
    runs = trained()["path"], trained(algorithm="unbiased.py")["path"]
    assert "only one has a bias" in dccl("soup", *runs, fails=True).err
    assert dccl("soup", *runs, "--json", ensemble=True).json["algorithm"] == "ensemble"


def test_a_run_that_was_copied_in_part_leaves_no_half_soup(dccl, twins):
    part = shutil.copytree(twins[0]["path"], "part", ignore=shutil.ignore_patterns("settings.*"))
    assert "settings.json is missing" in dccl("soup", part, twins[1]["path"], fails=True).err
    assert not Path("soup").exists()


@pytest.mark.slow
def test_a_uniform_soup_takes_a_run_that_harms_too(dccl, trained, learnt):
    runs = trained(lr=0.05, algorithm="erm")["path"], learnt["path"]
    made = dccl("soup", *runs, "--uniform", "--json").json
    assert (made["kind"], [run["chosen"] for run in made["runs"]]) == ("uniform", [True, True])
    first, second = map(weights, runs)
    mean = {name: ((first[name] + second[name]) / 2).to(first[name]) for name in first}
    torch.testing.assert_close(weights("soup"), mean)
    assert dccl("evaluate", "soup", "--json").json["accuracy"] == made["test_accuracy"]
    assert dccl("soup", *runs, "--json", out="other").json["kind"] == "greedy"


def mixed(tuned, start, share):
    return {
        name: ((1 - share) * tensor + share * start[name]).to(tensor) if name in start else tensor
        for name, tensor in tuned.items()
    }


@pytest.mark.slow
def test_towards_start_mixes_the_backbone_by_the_share_that_validates_best(dccl, trained, tiny):
    run = trained(lr=0.05, algorithm="erm")
    made = dccl("soup", run["path"], "--towards-start", "--json").json
    best = max(
        made["shares"],
        key=lambda tried: (tried["val_balanced_accuracy"], -tried["val_balanced_loss"]),
    )
    assert (made["kind"], made["val_accuracy"]) == ("towards-start", best["val_accuracy"])
    assert made["share"] == best["share"] > 0
    assert made["shares"][0]["val_loss"] == pytest.approx(run["val_loss"], rel=1e-4)
    start = safetensors.torch.load_file(tiny["weights"])
    start = {f"backbone.{name}": tensor for name, tensor in start.items()}
    torch.testing.assert_close(weights("soup"), mixed(weights(run["path"]), start, made["share"]))
    assert dccl("evaluate", "soup", "--json").json["accuracy"] == made["test_accuracy"]
    dccl("export", "soup", "exported")


@pytest.mark.slow
def test_the_share_does_not_depend_on_the_held_out_domain(dccl, trained, tiny, shapes):
    def soup(out):
        run = trained(**tiny, cache=None, dataset=shapes, algorithm="erm", out="runs")
        return dccl("soup", run["path"], "--towards-start", "--json", out=out).json

    before = soup("before")
    for old, new in (("bar", "swap"), ("disc", "bar"), ("swap", "disc")):
        (shapes / "red" / old).rename(shapes / "red" / new)
    after = soup("after")
    assert after["images_hash"] != before["images_hash"]
    assert (after["share"], after["shares"]) == (before["share"], before["shares"])


@pytest.mark.slow
def test_a_warm_started_run_goes_back_towards_that_model(dccl, trained, learnt):
    start = shutil.copytree(learnt["path"], Path("start").absolute())
    run = trained(init=start, lr=0.05, algorithm="erm", out="runs")["path"]
    start.rename("moved")
    command = ("soup", run, "--towards-start")
    assert "Name its place with --init" in dccl(*command, fails=True).err
    assert "from another model" in dccl(*command, init=run, fails=True).err
    assert "share of the start" in dccl(*command, init="moved").out
    share = json.loads(Path("soup/soup.json").read_text())["share"]
    assert share > 0
    torch.testing.assert_close(weights("soup"), mixed(weights(run), weights("moved"), share))


@pytest.mark.slow
def test_what_has_no_start_to_go_towards_is_refused(dccl, trained, random_weights):
    run, other = trained()["path"], random_weights("test_resnet", seed=1)
    probe = trained(algorithm="probe", steps=None, eval_every=None, batch_size=None, lr=None)
    for words, message in [
        ([run, "--weights", other], "started from other weights"),
        ([run, "--init", run], "was not warm-started"),
        ([run, run], "takes one run"),
        ([run, "--uniform"], "takes one run"),
        ([probe["path"]], "is a probe"),
        ([trained(algorithm="pcl")["path"]], "batch statistics"),
    ]:
        assert message in dccl("soup", *words, "--towards-start", fails=True).err
    second = trained(algorithm="erm")["path"]
    assert "no effect without" in dccl("soup", run, second, weights=other, fails=True).err
    assert not Path("soup").exists()
