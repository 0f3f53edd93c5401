"""A job's order as it is stored, and the walk that finds jobs and runs."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.reports.released import without_new_keys
from trainer.jobs.job import Job
from trainer.jobs.order import JobOrder, JobQueue
from trainer.runs.folder import RunError

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def job():
    shutil.copytree(SAMPLES / "queued", "runs")
    return Job.all_in(Path("runs"))[-1]


def edit(job, change):
    path = job.path / "job.json"
    stored = json.loads(path.read_text())
    del stored["seal"]
    change(stored)
    path.write_text(json.dumps(stored))


def test_a_released_order_is_written_again_with_all_of_its_keys(job):
    released = json.loads((job.path / "job.json").read_text())
    del released["seal"]
    order = job.read_order()
    assert order.queue == JobQueue(Path("/tmp/shapes-project/service/.lock"), is_durable=True)
    assert order.chosen_caches == {released["cache_wish"]: Path(released["settings"]["cache"])}
    job.write_order(order)
    assert without_new_keys(json.loads((job.path / "job.json").read_text()), released) == released


@pytest.mark.parametrize("queue", [None, JobQueue(None), JobQueue(Path("lock"))])
def test_an_order_reads_back_whatever_its_queue_and_its_names(job, queue):
    name = os.fsdecode(b"caf\xe9")
    order = JobOrder(
        settings={"dataset": name, "lr": 1, "w_gt": 1.0}, output=Path(name), label=name, queue=queue
    )
    job.write_order(order)
    assert repr(job.read_order()) == repr(order)


def test_the_record_of_an_older_order_gains_the_keys_that_it_lacks(job):
    edit(job, lambda stored: stored["heading"].pop("method_hash"))
    assert job.read_order().record["method_hash"] is None


@pytest.mark.parametrize("key", ["settings", "makes", "heading", "needs"])
def test_a_value_of_the_wrong_type_is_named_as_it_is_stored(job, key):
    edit(job, lambda stored: stored.update({key: 3}))
    with pytest.raises(RunError, match=rf"job.json is damaged \({key}: .*Submit its job again"):
        job.read_order()


def test_only_a_report_looks_into_the_folders_below(job, dccl):
    shutil.copytree("runs", "outer/inner")
    assert dccl("status", "outer", "--json").json["jobs"] == []
    assert dccl("cancel", "outer", "--json").json["cancelled"] == []
    assert len(dccl("report", "outer", "--json").json["tables"]) == 1
