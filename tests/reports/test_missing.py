"""Gaps, copies and bad folders."""

import json
import shutil
from pathlib import Path

import pytest


def test_unfinished_planned_and_absent_runs_are_named(dccl, runs):
    runs.row(algorithm="erm", seed=0)
    runs.row(algorithm="erm", seed=1)
    runs.row(seed=0)
    runs.unfinished("blue", seed=1)
    runs.planned("green", seed=1)
    assert dccl("report").out.split("Missing:\n")[1].strip() == (
        "DCCL: unfinished for seed 1 on blue; not started for seed 1 on green; "
        "no run for seed 1 on red"
    )


def test_rows_that_lack_the_same_runs_share_a_line(dccl, runs):
    def missing():
        return dccl("report").out.split("Missing:\n")[1].strip()

    runs.finished("red", algorithm="erm")
    runs.finished("red", algorithm="swad")
    assert missing() == "every row: no run for seed 0 on blue, green"
    runs.row()
    assert missing() == "ERM; SWAD: no run for seed 0 on blue, green"


@pytest.mark.parametrize("name", ["table", "markdown", "csv", "latex", "html"])
def test_a_sweep_that_has_not_started_has_its_rows(dccl, runs, name):
    runs.planned("red", algorithm="miro")
    out = dccl("report", format=name).out
    assert "MIRO" in out
    assert "red seed 0 planned" in out or "not started for seed 0" in out


def test_a_job_that_ran_is_neither_missing_nor_a_repeat(dccl, runs):
    runs.planned("red", name=runs.finished("red").name)
    report = dccl("report", "--json").json
    assert [run["state"] for run in report["tables"][0]["rows"][0]["runs"]] == ["finished"]
    assert report["repeats"] == []


def test_a_copied_run_counts_once(dccl, runs, rows):
    folder = runs.finished()
    shutil.copytree(folder, "runs/z/backup")
    assert len(rows()["DCCL"]["runs"]) == 1
    assert f"runs/z/backup: a copy of {folder}" in dccl("report").out


def test_of_two_results_for_one_run_the_better_is_not_preferred(dccl, runs, rows):
    runs.unfinished("red")
    runs.finished(accuracy=0.25)
    runs.finished(accuracy=0.75, dataset="renamed")
    assert rows()["DCCL"]["domains"]["red"]["by_seed"] == {"0": 0.25}
    assert "other scores" in dccl("report").out


def test_links_are_followed_once_and_hidden_folders_not_at_all(dccl, runs):
    runs.finished().rename("elsewhere")
    Path("runs/linked").symlink_to("../elsewhere")
    Path("runs/loop").symlink_to(".")
    Path("runs/.editor").mkdir()
    Path("runs/.editor/settings.json").write_text("{}")
    report = dccl("report", "--json").json
    assert [run["path"] for run in report["tables"][0]["rows"][0]["runs"]] == ["runs/linked"]
    assert report["unreadable"] == report["repeats"] == []


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (b'{"format_version": 1, "alg', "Unterminated string"),
        (b"[]", "cannot be read"),
        (b'{"format_version": 1}', "is missing"),
        ({"format_version": 99}, "Upgrade dccl"),
        ({"test_accuracy": "high"}, "test_accuracy cannot be 'high'"),
        ({"test_accuracy": float("nan")}, "not between 0 and 1"),
        ({"departures": {"steps": ["many"]}}, "steps cannot be"),
        ({"test_domain": "mauve"}, "none of its domains"),
    ],
)
def test_a_bad_folder_is_listed_and_spoils_nothing(dccl, runs, damage, cause):
    runs.finished("blue", 0.25)
    file = runs.finished("red") / "result.json"
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(file.read_text()) | damage).encode()
    file.write_bytes(damage)
    table, unreadable = dccl("report").out.split("Unreadable:")
    assert "25.0" in table
    assert str(file.parent) in unreadable
    assert cause in unreadable


@pytest.mark.parametrize(
    ("name", "state"), [("finished_1", "finished"), ("unfinished_1", "interrupted")]
)
def test_a_released_run_is_in_reports_and_status(dccl, name, state):
    shutil.copytree(Path(__file__).parents[1] / "training" / "samples" / name, f"runs/{name}")
    report = dccl("report", "--json").json
    assert (len(report["tables"]), report["unreadable"]) == (1, [])
    assert [job["state"] for job in dccl("status", "--json").json["jobs"]] == [state]


def test_a_bad_job_is_listed_in_every_format(dccl, runs):
    runs.finished()
    runs.planned("blue", name="broken-job").write_text("{}")
    for name in ("table", "markdown", "latex", "html", "json"):
        assert "broken-job" in dccl("report", format=name).out
    assert "broken-job" in dccl("report", format="csv").err


def test_with_nothing_to_report_the_error_says_why(dccl, runs):
    assert "runs is not a folder" in dccl("report", fails=True).err
    Path("runs").mkdir()
    assert "There are no runs in runs" in dccl("report", fails=True).err
    runs.finished(format_version=2)
    assert "Upgrade dccl" in dccl("report", fails=True).err
