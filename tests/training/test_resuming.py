"""However a run ends early, the same command reaches the weights of one that never stopped."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

from trainer.engine.selection import LaterAveraging
from trainer.runs.checkpoint import load_checkpoint, save_checkpoint
from trainer.runs.folder import RunFolder


def only_folder():
    (path,) = Path("runs").iterdir()
    return RunFolder(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "step", "stop"),
    [
        ({"head_layers": 2}, 3, signal.SIGTERM),
        ({"algorithm": "swad", "lr": 0.02, "steps": 20}, 17, signal.SIGINT),
        ({"algorithm": "erm"}, 4, signal.SIGTERM),
        ({"algorithm": "pcl"}, 1, signal.SIGINT),
        ({"algorithm": "dccl-paper"}, 5, signal.SIGTERM),
        ({"algorithm": "swad", "precision": "fp16", "batch_size": 1}, 3, signal.SIGTERM),
    ],
)
def test_a_signal_saves_first(train, at_step, flags, step, stop):
    flags = {"steps": 6} | flags
    unbroken = train(out="unbroken", **flags)
    at_step(step, lambda: signal.raise_signal(stop))
    assert f"Stopped after step {step}" in train(fails=True, **flags)
    resumed = train(**flags)
    assert resumed.result["resumed_from"] == step
    assert resumed.model_bytes == unbroken.model_bytes
    assert resumed.metrics == unbroken.metrics


@pytest.mark.slow
def test_a_killed_process_holds_its_folder_until_it_dies(train, command_line, shared_cache, brief):
    flags = {"steps": 40, "eval_every": 3}
    words = command_line("train", cache=shared_cache, test_domain="red", **brief | flags)
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
        try:
            while not list(Path().glob("runs/*/checkpoint.safetensors")):
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(signal.SIGSTOP)
            assert "Another process is training" in train(fails=True, **flags)
        finally:
            process.kill()
    (only_folder().path / ".left-by-the-kill.partial").touch()
    resumed = train(**flags)
    assert resumed.result["resumed_from"] >= 3
    assert resumed.model_bytes == train(out="unbroken", **flags).model_bytes
    assert not list(resumed.folder.path.glob("*.partial"))


@pytest.mark.slow
def test_a_run_stopped_while_it_tests_repeats_no_step(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LaterAveraging, "select", lambda _: signal.raise_signal(signal.SIGINT))
        train(fails=True)
    resumed = train()
    assert resumed.result["resumed_from"] == 4
    assert resumed.model_bytes == train(out="unbroken").model_bytes


@pytest.mark.slow
def test_a_damaged_checkpoint_is_not_trusted(train, at_step):
    at_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    train(fails=True)
    with only_folder().checkpoint.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    again = train()
    assert "damaged" in again.messages
    assert again.model_bytes == train(out="unbroken").model_bytes


def test_a_checkpoint_keeps_nested_values_and_shared_tensors(tmp_path):
    tensor = torch.arange(3.0)
    state = {"a": [tensor, {"b": None, "c": tensor}], "d": 0.1}
    save_checkpoint(tmp_path / "state", state)
    loaded = load_checkpoint(tmp_path / "state", torch.device("cpu"))
    assert repr(loaded) == repr(state)


def test_a_loss_that_is_not_finite_says_what_to_change(train):
    assert "Lower --lr from 1e+20" in train(fails=True, lr=1e20)
    assert not only_folder().is_finished


def test_running_out_of_memory_says_what_to_change(train, at_step):
    at_step(1, lambda: torch.empty(2**60, dtype=torch.uint8))
    message = " ".join(train(fails=True).split())
    assert "Use --grad-checkpointing" in message
    assert "lower --batch-size from 4" in message
