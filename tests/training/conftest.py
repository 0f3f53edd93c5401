from pathlib import Path

import pytest
import safetensors.torch

from trainer.engine.learner import Learner
from trainer.models.files import read_file
from trainer.runs.folder import RunFolder


class Run:
    def __init__(self, result):
        self.result = result
        self.folder = RunFolder(Path(result["path"]))
        self.metrics = self.folder.read_metrics()
        self.model_bytes = self.folder.model.read_bytes()
        self.weights = safetensors.torch.load(self.model_bytes)

    @property
    def learnt(self):
        """All of the model's file but its list of test images."""
        description, tensors = read_file(self.folder.model)
        del description["seen"]["tested"]
        return description, safetensors.torch.save(tensors)


@pytest.fixture
def train(dccl, brief, shared_cache):
    """A brief run from the shared cache with red held out. None drops one of those flags."""

    def run(fails=False, **flags):
        flags = {"cache": shared_cache, "test_domain": "red"} | brief | flags
        given = {name: value for name, value in flags.items() if value is not None}
        outcome = dccl("train", "--json", fails=fails, **given)
        if fails:
            return outcome.err
        run = Run(outcome.json[0])
        run.messages = outcome.err
        return run

    return run


@pytest.fixture
def live(tiny, shared_cache):
    """The flags that train on the shared cache's images, without it."""
    return tiny | {"cache": None, "dataset": shared_cache.parents[1] / "shapes"}


@pytest.fixture
def at_step(monkeypatch):
    """Have `action` happen once, during that step of the next run."""
    step = Learner.step

    def arrange(number, action):
        countdown = iter(range(number - 1, -1000, -1))

        def step_with_event(*args):
            if next(countdown) == 0:
                action()
            return step(*args)

        monkeypatch.setattr(Learner, "step", step_with_event)

    return arrange
