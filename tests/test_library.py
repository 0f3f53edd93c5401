"""The packages as a library: which way their imports run, and what they leave alone."""

import ast
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from featcache import CachedDataset
from trainer import TrainSettings, train

ROOT = Path(__file__).parents[1]
BOTTOM_UP = [
    *(
        f"featcache.{name}"
        for name in [
            "errors",
            "hashing",
            "text",
            "progress",
            "durable",
            "locks",
            "settings",
            "sketch",
            "stores",
        ]
    ),
    *(
        f"featcache.{name}"
        for name in ["device", "datasets", "backbones", "views", "credentials", "cluster"]
    ),
    *(f"featcache.{name}" for name in ["cache", "anchors", "dataset"]),
    *(f"trainer.{name}" for name in ["method_table", "recipe", "losses", "methods", "data"]),
    *(f"trainer.{name}" for name in ["runs", "models", "config", "engine"]),
    *(f"trainer.{name}" for name in ["jobs", "reports", "sweeps", "analyses"]),
    "cli",
]


def level(module):
    return BOTTOM_UP.index("cli" if module.startswith("cli") else ".".join(module.split(".")[:2]))


def imports(package):
    """Pairs of a module and one of ours that it imports."""
    for path in sorted((ROOT / package).rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(
                ("featcache.", "trainer.", "cli")
            ):
                yield module, node.module


@pytest.mark.parametrize("package", ["featcache", "trainer"])
def test_no_import_runs_back_up(package):
    pairs = [pair for pair in imports(package) if pair[0] != f"{package}.__init__"]
    assert pairs
    assert not [pair for pair in pairs if level(pair[1]) > level(pair[0])]


def test_only_processes_of_our_own_tune_the_allocator():
    pairs = [pair for package in ("featcache", "trainer", "cli") for pair in imports(package)]
    users = {module for module, imported in pairs if imported.endswith(".allocator")}
    assert users == {"cli.main", "trainer.jobs.process", "featcache.cluster"}


@pytest.mark.slow
def test_training_imports_nothing_that_only_pages_and_clusters_need():
    program = "import sys, trainer.engine.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert "trainer.models.loader" in loaded
    assert not {"jinja2", "sklearn", "matplotlib", "dask"}.intersection(loaded)


def test_training_leaves_the_process_as_it_was(shared_cache, brief):
    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            torch.backends.cudnn.benchmark,
            torch.get_num_threads(),
            signal.getsignal(signal.SIGINT),
            list(sys.path),
        )

    before = state()
    train(TrainSettings(cache=shared_cache, test_domain="red", **brief))
    CachedDataset(shared_cache, device="cpu").backbone()
    assert state() == before
