"""A GPU that this build of torch cannot use is named, with its driver and the build to install."""

import os

import pytest
import torch

from featcache.device import runtime


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A card as `nvidia-smi` lists it, beside a torch built for CUDA 13."""

    def install(card, driver, capability, cuda="13.0"):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{card}, {driver}.54.03, {capability}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        is_seen = bool(cuda) and driver >= 580
        answers = {
            "is_available": is_seen,
            "device_count": int(is_seen),
            "get_device_name": card,
            "get_device_capability": tuple(map(int, capability.split("."))),
            "get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        runtime._warn_once.cache_clear()

    return install


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "cause", "remedy"),
    [
        (("A100", 535, "8.0"), "needs driver 580", "Install the cu126 builds"),
        (("Tesla V100", 580, "7.0"), "has no kernels", "Install the cu126 builds"),
        (("RTX 5090", 570, "12.0"), "needs driver 580", "Install driver 580"),
        (("A100", 470, "8.0"), "needs driver 580", "Install driver 525"),
        (("H100", 580, "9.0", None), "without CUDA", "Install the cu130 builds"),
    ],
)
def test_auto_warns_and_cuda_refuses(dccl, machine, shapes, tiny, card, cause, remedy):
    machine(*card)
    flags = tiny | {"dataset": shapes, "views": 1}
    refusal = dccl("cache", "build", fails=True, **flags | {"device": "cuda"}).err
    warned = dccl("cache", "build", **flags | {"device": "auto"}).err
    for words in (f"{card[0]} (driver {card[1]})", cause, remedy):
        assert words in refusal
        assert warned.count(words) == 1
    assert "Building on cpu (" in warned


def test_a_usable_or_a_hidden_card_draws_no_warning(machine, monkeypatch, caplog):
    machine("RTX 4090", 580, "8.9")
    assert runtime.Runtime.choose().is_cuda
    machine("A100", 535, "8.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not runtime.Runtime.choose().is_cuda
    assert not caplog.records
