"""The methods in examples/ and in the manual, which use the public API alone."""

import ast
import re
from pathlib import Path

import pytest
import torch

import trainer
from trainer.methods.registry import find_method
from trainer.methods.spaces import drawn

ROOT = Path(__file__).parents[2]
SAM = ROOT / "examples" / "methods" / "sam.py"
STEM = "backbone.conv1.0.weight"


@pytest.mark.parametrize("path", sorted(SAM.parent.glob("*.py")), ids=lambda path: path.name)
def test_an_example_imports_nothing_private(path):
    tree = ast.parse(path.read_text())
    nodes = [one for one in ast.walk(tree) if isinstance(one, ast.ImportFrom)]
    (ours,) = [node for node in nodes if node.module.startswith(("trainer", "featcache"))]
    assert ours.module == "trainer"
    assert {alias.name for alias in ours.names} <= set(trainer.__all__)


def test_a_swept_radius_makes_runs_that_differ_and_none_is_erm(dccl, train, brief, shared_cache):
    Path("sweep.toml").write_text('test_domain = "red"\n[grid]\nradius = [0, 0.5]')
    flags = brief | {"algorithm": SAM, "cache": shared_cache, "steps": 2}
    jobs = dccl("sweep", "sweep.toml", "--dry-run", "--json", **flags).json["jobs"]
    none, some = (train(algorithm=SAM, set=f"radius={one}", steps=2) for one in (0, 0.5))
    assert [run.folder.path.resolve() for run in (none, some)] == [
        Path(job["path"]) for job in jobs
    ]
    assert jobs[0]["label"].startswith("radius=")
    assert some.metrics[0]["losses"]["worst"] > some.metrics[0]["losses"]["ce"]
    assert not torch.equal(some.weights[STEM], none.weights[STEM])
    torch.testing.assert_close(none.weights, train(algorithm="erm", steps=2).weights)


def test_the_manuals_method_runs_from_outside_the_project(train):
    page = (ROOT / "docs" / "extending.md").read_text()
    Path("centres.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    light, heavy = (train(algorithm="centres.py", set=f"gamma={one}", steps=1) for one in (0, 9))
    assert light.result["algorithm"] in page
    assert light.metrics[0]["losses"]["spread"] > 0
    assert not torch.equal(light.weights[STEM], heavy.weights[STEM])
    assert 0.1 < drawn(find_method("centres.py").method, None, 1, 0)["gamma"] < 10
