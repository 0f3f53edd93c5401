"""A run and the build of its cache, which the release at commit 92e322e queued on its service.

Their images and weights are those of `training/samples/pinned`. Never record them again.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.reports.released import over_swept_domains, without_new_keys
from tests.training import sample_network  # noqa: F401
from trainer.jobs import process
from trainer.jobs.backlog import Backlog
from trainer.jobs.job import Job

SAMPLES = Path(__file__).with_name("samples")
PINNED = Path(__file__).parents[1] / "training" / "samples" / "pinned"
RECORDED_IN = "/tmp/shapes-project"


@pytest.fixture(autouse=True)
def _project(_own_folder):
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("command", ["report", "status"])
def test_queued_jobs_read_as_they_did(dccl, command):
    expected = json.loads(Path("expected", f"queued-{command}.json").read_text())
    if command == "report":
        expected = over_swept_domains(expected, ["red"])
    assert without_new_keys(dccl(command, "queued", "--json").json, expected) == expected


def test_the_service_takes_them_up_and_they_make_what_was_planned(dccl, monkeypatch):
    monkeypatch.setattr(process, "_stop_with_the_worker", lambda _: None)  # there is none
    shutil.copytree(PINNED / "shapes", "shapes")
    shutil.copy(PINNED / "weights.safetensors", ".")
    for path in [*Path("queued").rglob("*.json"), *Path("service").rglob("*.json")]:
        moved = json.loads(path.read_text().replace(RECORDED_IN, str(Path.cwd())))
        del moved["seal"]  # it covers the paths
        path.write_text(json.dumps(moved))

    build, training = Backlog(Path("service")).unfinished()
    assert [build, training] == Job.all_in(Path("queued").absolute())
    assert training.needed_build() == build
    assert [process.main(build), process.main(training)] == [0, 0]
    jobs = dccl("status", "queued", "--json").json["jobs"]
    assert [job["state"] for job in jobs] == ["finished", "finished"]
    assert training.run.read_result()["recipe"]["w_gt"] == 0.1
