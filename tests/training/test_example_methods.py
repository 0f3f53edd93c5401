"""Methods that own their update, each from one file through the public API."""

import ast
import math
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

import trainer
from trainer.methods.files import MethodFile
from trainer.runs.checkpoint import load_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples" / "methods"
# Settings that bring each method's own state into play within six steps, and an option to sweep.
CASES = {
    "irm": ("warm_up = 2", "penalty = [1, 1000]"),
    "fish": ("", "meta_lr = [0.1, 0.5]"),
    "dann": ("turns = 2\ndropout = 0.5", "adversity = [0.1, 10]"),
    "moco": ("queue = 20", "momentum = [0.5, 0.999]"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_imports_nothing_private(name):
    nodes = ast.walk(ast.parse((EXAMPLES / f"{name}.py").read_text()))
    ours = [
        n
        for n in nodes
        if isinstance(n, ast.ImportFrom) and n.module.startswith(("trainer", "featcache"))
    ]
    assert [node.module for node in ours] == ["trainer"]
    assert {alias.name for alias in ours[0].names} <= set(trainer.__all__)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_it_resumes_exactly(train, at_step, name, precision):
    Path("run.toml").write_text(CASES[name][0])
    flags = {"algorithm": EXAMPLES / f"{name}.py", "config": "run.toml", "steps": 6, "lr": 1e-3}
    flags |= {"precision": precision, "batch_size": 2}
    unbroken = train(out="unbroken", **flags)
    at_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    train(fails=True, **flags)
    resumed = train(**flags)
    assert resumed.result["resumed_from"] == 3
    assert (resumed.model_bytes, resumed.metrics) == (unbroken.model_bytes, unbroken.metrics)


@pytest.mark.parametrize("name", CASES)
def test_a_swept_option_makes_runs_that_differ(dccl, brief, shared_cache, name):
    Path("sweep.toml").write_text("{}\n[grid]\n{}".format(*CASES[name]))
    flags = brief | {"algorithm": EXAMPLES / f"{name}.py", "cache": shared_cache, "lr": 1e-3}
    jobs = dccl("sweep", "sweep.toml", "--dry-run", "--json", test_domain="red", **flags).json[
        "jobs"
    ]
    results = [
        trainer.train(trainer.TrainSettings.from_mapping(job["settings"]))[0] for job in jobs
    ]
    assert [result["path"] for result in results] == [job["path"] for job in jobs]
    assert len({Path(one["path"], "metrics.jsonl").read_text() for one in results}) == 2
    assert jobs[0]["label"].startswith(CASES[name][1].split()[0] + "=")


def test_irms_penalty_on_a_worked_example():
    penalty = MethodFile(EXAMPLES / "irm.py").module().invariance_penalty
    found = penalty(torch.tensor([[[2.0, 0], [0, 1]]]), torch.tensor([[0, 0]]))
    assert found.item() == pytest.approx(-0.174289, abs=1e-5)


def stopped_after(train, at_step, steps, **flags):
    at_step(steps, lambda: signal.raise_signal(signal.SIGTERM))
    train(fails=True, steps=9, **flags)
    return load_checkpoint(next(Path("runs").glob("*/checkpoint.*")), torch.device("cpu"))[
        "learner"
    ]


def steps_taken(moments):
    return {int(one["step"]) for one in moments.values()}


def test_irm_resets_adam_when_its_warm_up_ends(train, at_step):
    state = stopped_after(train, at_step, 5, algorithm=EXAMPLES / "irm.py", set="warm_up=3")
    assert steps_taken(state["adam"]) == {2}


def test_danns_sides_take_turns(train, at_step):
    state = stopped_after(train, at_step, 5, algorithm=EXAMPLES / "dann.py", set="turns=2")
    taken = {name: steps_taken(moments) for name, moments in state["optimizers"].items()}
    assert taken == {"network": {2}, "discriminator": {3}}


def test_a_term_is_averaged_over_the_steps_that_gave_it(train):
    run = train(algorithm=EXAMPLES / "dann.py", set="turns=2", steps=6, eval_every=6)
    assert run.metrics[0]["losses"]["ce"] == pytest.approx(math.log(3), rel=0.25)


def test_fish_keeps_its_share_of_the_way(train, tiny):
    start = safetensors.torch.load_file(tiny["weights"])["conv1.0.weight"]
    flags = {"algorithm": EXAMPLES / "fish.py", "steps": 1, "lr": 0.01}
    whole, part = (train(**flags, set=f"meta_lr={share}").weights for share in (1, 0.25))
    stem = "backbone.conv1.0.weight"
    assert not torch.equal(whole[stem], start)
    torch.testing.assert_close(part[stem], start.lerp(whole[stem], 0.25))


def test_moco_starts_with_an_empty_queue_and_saves_a_plain_model(dccl, train):
    run = train(algorithm=EXAMPLES / "moco.py", eval_every=1)
    first, second, *_ = (line["losses"]["contrast"] for line in run.metrics)
    assert first == 0 < second
    assert {name.partition(".")[0] for name in run.weights} == {"backbone", "classifier"}
    assert (
        dccl("evaluate", run.result["path"], "--json").json["accuracy"]
        == run.result["test_accuracy"]
    )


def test_too_few_images_are_refused(train):
    assert "--batch-size of 2" in train(fails=True, algorithm=EXAMPLES / "irm.py", batch_size=1)
