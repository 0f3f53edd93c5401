"""Records that lack a key or were changed, and what the terminal shows."""

import json
import logging
import shutil
from pathlib import Path

import pytest

from cli.terminal import MessageHandler, print_table
from featcache.errors import first_few
from featcache.text import some
from trainer import TrainSettings, train
from trainer.jobs.backlog import Backlog
from trainer.jobs.cancellation import cancel
from trainer.jobs.job import Job
from trainer.jobs.order import JobOrder, JobQueue
from trainer.jobs.status import survey
from trainer.runs.folder import RunFolder


@pytest.fixture(scope="module")
def trained(tmp_path_factory, shared_cache, brief):
    out = tmp_path_factory.mktemp("runs")
    train(TrainSettings(cache=shared_cache, test_domain="red", out=out, **brief))
    return out


@pytest.fixture
def run(trained):
    (folder,) = shutil.copytree(trained, Path("runs").absolute()).iterdir()
    return RunFolder(folder)


def spoilt(path):
    """Write the record without each of its keys in turn, and with each as null."""
    record = json.loads(path.read_text())
    record.pop("seal", None)  # as the records of older versions have none
    for key in record:
        path.write_text(json.dumps({name: record[name] for name in record if name != key}))
        yield key
        path.write_text(json.dumps(record | {key: None}))
        yield key


def test_a_result_that_lacks_any_key_gives_no_traceback(run, dccl):
    failed = set()
    for key in spoilt(run.path / "result.json"):
        (status,) = survey(Path("runs"))
        assert cancel(Path("runs")) == []
        if status.state == "failed":
            assert str(run.path.name) in status.detail
            failed.add(key)
    assert {"test_accuracy", "val_accuracy", "seed", "recipe"} <= failed
    assert "result.json does not match" in dccl("status", "runs").err


@pytest.mark.parametrize("name", ["job.json", "outcome.json"])
def test_a_jobs_record_that_lacks_any_key_gives_no_traceback(run, name):
    (run.path / "result.json").unlink()
    job = Job.training(run)
    record, queue = run.read_settings(), JobQueue(Path("gone"))
    job.write_order(JobOrder(settings={}, output=run.path, record=record, queue=queue))
    if name == "outcome.json":
        job.end("cancelled")
    states = {survey(Path("runs"))[0].state for _ in spoilt(job.path / name)}
    assert "failed" in states
    assert "finished" not in states


def test_a_changed_score_is_warned_of_and_a_reformatted_file_is_not(run, dccl):
    file = run.path / "result.json"
    result = json.loads(file.read_text())
    file.write_text(json.dumps(result, sort_keys=True, indent=8), newline="\r\n")
    assert "Warning" not in dccl("report", "runs").err
    file.write_text(json.dumps(result | {"test_accuracy": 0.987}))
    assert "result.json does not match the checksum" in dccl("report", "runs").err


def test_a_job_that_never_reached_the_service_is_not_shown_as_queued(run):
    (run.path / "result.json").unlink()
    job, backlog = Job.training(run), Backlog(Path("service").absolute())
    backlog.folder.mkdir()
    queue = JobQueue(backlog.lock, is_durable=True)
    job.write_order(JobOrder(settings={}, output=run.path, queue=queue))
    assert survey(Path("runs"))[0].state == "interrupted"
    backlog.add([job])
    assert survey(Path("runs"))[0].state == "queued"


def test_an_error_of_the_file_system_names_the_path_and_a_remedy(run, dccl):
    Path("file").touch()
    error = dccl("report", "runs", out="file/report.csv", fails=True).err
    assert error.startswith("Error: file")
    assert "A file is in the way" in error


def test_a_line_break_in_a_name_is_spelt_out_in_tables_and_lists(capsys):
    print_table(["a\nb"], [["c\nd"]])
    shown = capsys.readouterr().out
    assert (r"a\nb" in shown, r"c\nd" in shown) == (True, True)
    assert (some(["a\nb"]), first_few(["a\nb"])) == (r"a\nb", r"  a\nb")


def test_a_warning_appears_once_a_command(capsys):
    for _command in range(2):
        handler = MessageHandler()
        for level in [logging.WARNING, logging.INFO] * 3:
            handler.emit(logging.makeLogRecord({"levelno": level, "msg": "again"}))
        shown = capsys.readouterr().err
        assert (shown.count("Warning: again"), shown.count("again")) == (1, 4)
