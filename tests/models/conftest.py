from pathlib import Path

import pytest

from trainer import TrainSettings, train


@pytest.fixture(scope="session")
def trained(tmp_path_factory, shared_cache):
    """A run's result, with red held out. Runs are shared, so no test may change one."""
    out = tmp_path_factory.mktemp("trained")

    def result(**flags):
        usual = {"cache": shared_cache, "test_domain": "red", "out": out, "device": "cpu"}
        usual |= {"steps": 6, "eval_every": 3, "batch_size": 6, "lr": 1e-3, "precision": "fp32"}
        (found,) = train(TrainSettings(**usual | flags))
        return found | {"path": Path(found["path"])}

    return result


@pytest.fixture(scope="session")
def learnt(trained):
    """Long enough to tell the shapes apart, so that wrong pixels or weights would show."""
    return trained(steps=40, eval_every=20)


@pytest.fixture(scope="session")
def source(shared_cache):
    return shared_cache.parents[1] / "shapes"
