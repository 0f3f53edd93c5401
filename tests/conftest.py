"""Fixtures: the real command, run in this process, on a tiny dataset with a tiny network."""

import json
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import hypothesis
import pytest
import safetensors.torch
import timm
import torch

from cli.main import main
from featcache.cache.build.builder import build_cache
from featcache.settings import BuildSettings
from tests.pictures import write_dataset

pytest_plugins = ["tests.rehearsal.plugin"]

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")
# Tensors this small gain nothing from threads, and lose much on a busy machine.
torch.set_num_threads(1)
# A shell's background jobs, and their children, ignore the Ctrl-C that some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test works in its own folder, where `data`, `caches` and `runs` then land."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DCCL_DATA", raising=False)
    monkeypatch.delenv("DCCL_CACHE", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def dccl(capsys):
    """`dccl("cache", "build", "--json", image_size=32, pixels=False)`: keywords become flags.

    The command must succeed, or with `fails=True` must fail.
    """

    def run(*words, fails=False, **flags):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([*map(str, words), *as_flags(flags)])
        outcome = Outcome(exit_.value.code or 0, *capsys.readouterr())
        assert bool(outcome.code) == fails, outcome
        return outcome

    return run


@pytest.fixture(scope="session")
def command_line():
    """The words that start the installed command in a process of its own. That takes seconds."""
    program = str(Path(sys.executable).with_name("dccl"))
    return lambda *words, **flags: [program, *map(str, words), *as_flags(flags)]


def as_flags(flags):
    for name, value in flags.items():
        yield f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        if not isinstance(value, bool):
            yield str(value)


@pytest.fixture(scope="session")
def random_weights(tmp_path_factory):
    """A file of seeded weights for a timm model, with batch norms that do something."""
    folder = tmp_path_factory.mktemp("weights")

    def write(name, seed=0):
        path = folder / f"{name}-{seed}.safetensors"
        if not path.exists():
            torch.manual_seed(seed)
            model = timm.create_model(name)
            for norm in model.modules():
                if isinstance(norm, torch.nn.BatchNorm2d):
                    for tensor in (norm.weight, norm.running_var):
                        torch.nn.init.uniform_(tensor, 0.6, 1.2)
                    for tensor in (norm.bias, norm.running_mean):
                        torch.nn.init.normal_(tensor, std=0.1)
            safetensors.torch.save_file(model.state_dict(), path)
        return path

    return write


@pytest.fixture(scope="session")
def tiny(random_weights):
    """The flags of a ResNet of half a million weights, for `cache build` and `train` alike."""
    return {
        "backbone": "test_resnet",
        "weights": random_weights("test_resnet"),
        "image_size": 32,
        "device": "cpu",
        "precision": "fp32",
    }


@pytest.fixture(scope="session")
def brief():
    """The flags of a very short run."""
    return {"steps": 4, "eval_every": 2, "batch_size": 4, "device": "cpu", "precision": "fp32"}


@pytest.fixture
def shapes(tmp_path):
    """A dataset of 54 images that the test may change. Its domains are blue, green and red."""
    return write_dataset(tmp_path / "shapes")


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory, tiny):
    """The folder of a cache of such a dataset, with two views. No test may change either."""
    folder = tmp_path_factory.mktemp("shared")
    dataset = write_dataset(folder / "shapes")
    settings = BuildSettings(dataset=dataset, cache_dir=folder / "caches", views=2, **tiny)
    return build_cache(settings).path
