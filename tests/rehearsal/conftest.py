import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

from cli.main import main
from tests.conftest import as_flags
from tests.pictures import write_dataset
from tests.rehearsal.steps import BRIEF


@dataclass
class Run:
    result: dict
    messages: str

    @property
    def losses(self):
        """The mean of each term, up to the last validation."""
        lines = Path(self.result["path"], "metrics.jsonl").read_text().splitlines()
        return json.loads(lines[-1])["losses"]


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("rehearsal") / "shapes", per_class=4)


@pytest.fixture(scope="session")
def network(tiny):
    return {name: tiny[name] for name in ("backbone", "weights", "image_size")}


@pytest.fixture(scope="session")
def cache(images, network):
    """Built on the device. No test may change it."""
    folder = images.with_name("caches")
    _succeed("cache", "build", dataset=images, cache_dir=folder, views=2, **network)
    (manifest,) = folder.glob("*/manifest.json")
    return manifest.parent


@pytest.fixture(scope="session")
def runs(images, cache):
    """The folders of two runs on the device, which make a soup. No test may change them."""
    folder = images.with_name("runs")
    for lr in (1e-3, 9e-4):
        _succeed("train", cache=cache, out=folder, lr=lr, **BRIEF)
    return sorted(result.parent for result in folder.glob("*/result.json"))


@pytest.fixture
def on_cuda(dccl):
    """`dccl` with `--device cuda --json`. A command that keeps to the CPU fails the test."""

    def run(*words, **flags):
        devices = set()

        def note_devices(module, inputs):
            devices.update(weight.device.type for weight in module.parameters(recurse=False))

        with register_module_forward_pre_hook(note_devices):
            outcome = dccl(*words, "--json", device="cuda", **flags)
        assert "cuda" in devices
        return outcome

    return run


@pytest.fixture
def train(dccl, cache, images, network):
    """A brief run on the device, with red held out."""

    def run(*, live=False, fails=False, **flags):
        source = network | {"dataset": images} if live else {"cache": cache}
        flags = BRIEF | source | {"device": "cuda"} | flags
        outcome = dccl("train", "--json", fails=fails, **flags)
        return Run({} if fails else outcome.json[0], outcome.err)

    return run


def _succeed(*words, **flags):
    with pytest.raises(SystemExit) as exit_:
        main([*words, *as_flags(flags | {"device": "cuda", "precision": "fp32"})])
    assert not exit_.value.code
