"""Searches that the release at commit 92e322e ran, and what it said of them.

`samples/grid` has `choose = true`, and `samples/draws` is under each of DomainBed's rules. Their
images and weights are those of `training/samples/pinned`. Never record them again.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.reports.released import over_swept_domains, without_new_keys
from tests.training import sample_network  # noqa: F401

SAMPLES = Path(__file__).with_name("samples")
PINNED = Path(__file__).parents[1] / "training" / "samples" / "pinned"
RECORDED_IN = "/tmp/shapes-project"


@pytest.fixture(autouse=True)
def _project(_own_folder):
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)


def expected(name):
    return Path("expected", f"{name}.json").read_text()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("search", ["grid", "draws"])
@pytest.mark.parametrize(
    ("name", "words"),
    [("report", ["report"]), ("report-oracle", ["report", "--oracle"]), ("status", ["status"])],
)
def test_a_search_opens_unchanged_and_reads_as_it_did(dccl, search, name, words):
    before = contents(search)
    outcome = dccl(*words, search, "--json")
    recorded = json.loads(expected(f"{search}-{name}"))
    if name != "status":
        recorded = over_swept_domains(recorded, ["green", "red"] if search == "grid" else ["red"])
    assert without_new_keys(outcome.json, recorded) == recorded
    assert "Warning" not in outcome.err
    assert contents(search) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "rule"),
    [("grid", None), ("draws", "training-domain"), ("draws", "leave-one-out"), ("draws", "oracle")],
)
def test_the_same_sweep_finds_its_runs_and_its_winners(dccl, search, rule):
    shutil.copytree(PINNED / "shapes", "shapes")
    shutil.copy(PINNED / "weights.safetensors", ".")
    before = contents(search)
    flags = {"split": "domainbed"} | ({"choose": rule} if rule else {})
    # A dry run first, so that a run whose name has moved fails here and starts no cluster.
    planned = dccl("sweep", f"{search}.toml", "--dry-run", "--json", **flags).json["jobs"]
    assert all(job["finished"] for job in planned)

    summary = dccl("sweep", f"{search}.toml", "--json", **flags).out
    recorded = expected(f"{search}-sweep-{rule}" if rule else f"{search}-sweep")
    found, then = map(json.loads, (summary.replace(str(Path.cwd()), RECORDED_IN), recorded))
    assert without_new_keys(found, then) == then
    assert contents(search) == before
