import math
import re
import signal
from pathlib import Path

import pytest
import torch

from tests.rehearsal.steps import after_steps, waits_refused_in_steps
from tests.training.method_cases import CASES, as_toml
from trainer.engine import assembly

pytestmark = pytest.mark.cuda


def is_trained_on_the_device(run):
    is_finite = all(map(math.isfinite, [run.result["val_loss"], *run.losses.values()]))
    return is_finite and run.result["hardware"] == torch.cuda.get_device_name()


@pytest.mark.parametrize("algorithm", CASES)
def test_no_methods_step_waits(train, algorithm):
    # DANN's sides take turns, and the others have phases. Each needs a step after the first.
    steps = {"dann": 3, "cdann": 3, "metareg": 4, "comen": 4}.get(algorithm, 2)
    flags = {"algorithm": algorithm, "steps": steps, "eval_every": steps, "batch_size": 2}
    Path("options.toml").write_text(as_toml(CASES[algorithm]))
    with waits_refused_in_steps(last=steps):
        run = train(live=True, config="options.toml", precision="bf16", **flags)
    assert is_trained_on_the_device(run)


@pytest.mark.parametrize(
    "flags",
    [
        {"positives": "same-domain", "head_layers": 2, "gt_view": "other", "track_test": True},
        {"positives": "other-domains", "probe_init": True},
        {"algorithm": "pcl", "pcl_alignment": True, "precision": "fp16", "resident": False},
        {"live": True, "precision": "fp16", "resident": False},
        {"algorithm": "mldg", "precision": "fp16", "optimizer": "adamw", "batch_size": 1},
        {"algorithm": "mixstyle", "set": "across_domains=true", "optimizer": "sgd", "warmup": 3},
        {"algorithm": "sagnet", "precision": "fp16", "clip_gradients": 0.1},
        {"algorithm": "erm", "precision": "bf16", "clip_gradients": 0.1},
    ],
    ids=str,
)
def test_no_option_makes_a_step_wait(train, flags):
    with waits_refused_in_steps():
        assert is_trained_on_the_device(train(**flags))


@pytest.mark.parametrize("resident", [True, False])
def test_reading_ahead_does_not_wait(train, resident):
    # One thread reads one batch ahead, so the third is read after the first update.
    with waits_refused_in_steps(last=3):
        run = train(steps=3, eval_every=3, loader_threads=1, resident=resident)
    assert is_trained_on_the_device(run)


def test_the_example_methods_step_does_not_wait(train, pytestconfig):
    path = pytestconfig.rootpath / "examples" / "methods" / "sam.py"
    with waits_refused_in_steps():
        assert is_trained_on_the_device(train(algorithm=path, precision="bf16", batch_size=2))


@pytest.mark.parametrize("name", ["tent", "t3a"])
def test_a_method_adapts_on_the_device(train, on_cuda, pytestconfig, name):
    path = pytestconfig.rootpath / "examples" / "methods" / f"{name}.py"
    with waits_refused_in_steps():
        run = train(algorithm=path, precision="bf16", batch_size=2)
    found = on_cuda("evaluate", run.result["path"], algorithm=path).json
    reported = run.result["calibration"]["test_error_before"]
    assert found["calibration"]["error_before"] == pytest.approx(reported, abs=0.01)


def test_the_manuals_method_file_trains_without_waiting(train, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "extending.md").read_text()
    Path("centres.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    with waits_refused_in_steps():
        run = train(algorithm="centres.py")
    assert is_trained_on_the_device(run)
    assert run.losses["spread"] > 0


@pytest.mark.parametrize(
    "flags",
    [
        {"precision": "fp32"},
        {"precision": "fp16"},
        {"precision": "bf16", "resident": False},
        {"precision": "bf16", "grad_checkpointing": True, "batch_size": 1},
    ],
    ids=str,
)
def test_a_cached_run_follows_the_cpus_without_waiting(train, cache, flags):
    with waits_refused_in_steps():
        run = train(**flags)
    assert is_trained_on_the_device(run)
    assert ("Loading sketches" in run.messages) == flags.get("resident", True)
    # In a shared folder, where a run that is finished is not made again.
    on_cpu = train(
        **flags | {"device": "cpu", "precision": "fp32", "out": cache.parents[1] / "cpu"}
    )
    assert run.losses == pytest.approx(on_cpu.losses, rel=0.03)


def test_a_stopped_run_resumes(train):
    # fp16 has the most to restore: the loss scale, too.
    flags = {"precision": "fp16", "steps": 3, "eval_every": 3, "lr": 1e-3}
    unbroken = train(out="unbroken", **flags)
    with after_steps({1: lambda: signal.raise_signal(signal.SIGTERM)}):
        train(fails=True, **flags)
    resumed = train(**flags)
    assert resumed.result["resumed_from"] == 1
    assert resumed.losses == pytest.approx(unbroken.losses, rel=0.02)
    assert resumed.result["val_loss"] == pytest.approx(unbroken.result["val_loss"], rel=0.02)


@pytest.mark.parametrize("too_small", [False, True])
def test_cuda_graphs_give_way_to_checkpointing_that_turns_itself_on(train, monkeypatch, too_small):
    modes = set()
    monkeypatch.setattr(torch, "compile", lambda work, mode, **_: modes.add(mode) or work)
    monkeypatch.setattr(assembly, "needs_checkpointing", lambda *_: too_small)
    run = train(cuda_graphs=True)
    assert ("reduce-overhead" in modes) != too_small
    assert ("CUDA graphs stay off" in run.messages) == too_small
