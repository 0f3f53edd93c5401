"""A folder of runs, or a glob that matches several, where one model is wanted."""

import json
import os
import shutil
from pathlib import Path

import pytest

import trainer
from tests.models.loading import load


@pytest.fixture(scope="module")
def originals(tmp_path_factory, trained):
    """By name the newest is neither the first nor the last."""
    out = tmp_path_factory.mktemp("generations")
    seeds = (0, 2, 1)
    return [trained(algorithm="erm", steps=1, seed=seed, out=out)["path"] for seed in seeds]


@pytest.fixture
def newest(originals):
    """Of copies in `runs`, whose files' times say the opposite."""
    for age, run in enumerate(originals):
        copy = shutil.copytree(run, Path("runs", run.name))
        os.utime(copy / "result.json", (1000 - age, 1000 - age))
    return copy


def matches():
    return sorted(Path("runs").glob("*"))


def test_a_folder_means_its_newest_finished_run_and_says_so(dccl, newest, source):
    unfinished = shutil.copytree(newest, Path("runs/unfinished"))
    (unfinished / "result.json").unlink()
    expected = dccl("predict", newest, source / "red", "--json").json
    for words in (["runs"], matches()):
        outcome = dccl("predict", "--device", "cpu", *words, source / "red", "--json")
        assert outcome.json == expected
        assert f"Using {newest}, the newest of 3" in outcome.err
    assert trainer.Predictor("runs").classes == ["bar", "disc", "post"]
    for run in matches():
        (run / "result.json").unlink(missing_ok=True)
    assert "None of the runs in runs is finished" in dccl("evaluate", "runs", fails=True).err


@pytest.mark.slow
def test_every_command_of_one_model_takes_the_globs_matches(dccl, newest, source):
    before = sorted(Path("runs").rglob("*"))
    assert dccl("evaluate", *matches(), "--json").json == dccl("evaluate", newest, "--json").json
    assert str(newest) in dccl("analyze", "cam", *matches(), images=1).err
    assert str(newest) in dccl("analyze", "connectivity", *matches()).err
    dccl("export", *matches(), "exported")
    assert load("exported").record["seed"] == 1
    assert "Missing argument" in dccl("export", *matches(), fails=True).err
    flags = {"dataset": source, "test_domain": "red", "algorithm": "erm", "out": "more"}
    flags |= {"steps": 1, "batch_size": 2, "device": "cpu"}
    runs = [
        dccl("train", "--init", *words, "--json", **flags).json[0]["path"]
        for words in (["runs"], matches(), [newest])
    ]
    assert len(set(runs)) == 1
    assert json.loads(Path(runs[0], "settings.json").read_text())["given"]["init"] == str(newest)
    assert sorted(Path("runs").rglob("*")) == before


def test_runs_of_different_folders_are_refused_and_a_soup_takes_no_newest(dccl, newest, source):
    other = shutil.copytree(newest, Path("elsewhere/run"))
    assert "are both runs" in dccl("predict", newest, other, source, fails=True).err
    Path("runs/notes.txt").touch()
    assert "stands before the run" in dccl("predict", *matches(), source, fails=True).err
    assert "Name each of them" in dccl("soup", "runs", other, fails=True).err


def test_it_names_the_held_out_domain_where_they_differ(dccl, newest, trained):
    trained(algorithm="erm", steps=1, test_domain="blue", out=Path("runs"))
    assert "held-out domain is blue. For red, name" in dccl("evaluate", "runs").err


def test_runs_without_a_time_are_the_oldest_and_go_by_their_files(newest):
    def forget_time(run):
        file = run / "result.json"
        result, modified = json.loads(file.read_text()), file.stat().st_mtime
        del result["finished_at"]
        file.write_text(json.dumps(result))
        os.utime(file, (modified, modified))

    first, _, last = matches()
    for run in (first, newest):
        forget_time(run)
    assert load("runs").path == last
    forget_time(last)
    assert load("runs").path == first
