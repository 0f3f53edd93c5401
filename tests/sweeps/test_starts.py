"""Sweeps that build on a model or a teacher, or that go without some labels."""

from pathlib import Path

import pytest

from tests.pictures import write_dataset
from tests.sweeps.pretend import pretend_finished
from trainer.runs.folder import RunFolder


@pytest.mark.slow
def test_leaving_one_out_reads_no_label_that_the_ratio_dropped(dccl, shapes, tiny, sweep_file):
    path = sweep_file(
        "algorithm = 'erm'\ndraws = 1\nchoose = 'leave-one-out'\ntest_domain = 'red'\n"
        "label_ratio = 0.5\nsplit = 'domainbed'"
    )
    flags = {"dataset": "shapes"} | tiny
    curve = {100: {"larger": 0.9, "smaller": 0.2}, 200: {"larger": 0.3, "smaller": 0.6}}
    for folder in pretend_finished(path, **flags):
        RunFolder(folder).write_metrics(
            [
                {"step": step, "oracle_by_domain": dict.fromkeys(("blue", "green", "red"), scores)}
                for step, scores in curve.items()
            ]
        )
    (pick,) = dccl("sweep", path, "--json", **flags).json["chosen"]
    assert (pick["step"], pick["score"]) == (200, 0.6)

    (write_dataset(Path("more"), per_class=1, seed=1) / "red").rename(shapes / "pink")
    assert "pink has too few" in dccl("sweep", path, "--dry-run", fails=True, **flags).err


@pytest.mark.slow
def test_a_sweep_keeps_its_starts_flips_and_takes_a_teachers_name(
    dccl, shapes, tiny, brief, sweep_file
):
    flags = {"dataset": shapes, "test_domain": "red"}
    dccl("train", algorithm="erm", flip=False, out="first", **flags | tiny | brief)
    teacher = dccl("cache", "build", "--json", dataset=shapes, views=0, **tiny).json["path"]
    path = sweep_file("init = 'first'\nteacher = 'test_resnet'\nuse_cache = true")
    plan = dccl("sweep", path, "--dry-run", "--json", **flags | tiny).json
    (settings,) = (job["settings"] for job in plan["jobs"] if "init" in job["settings"])
    assert settings["flip"] is False
    assert Path(settings["teacher"]) == Path(teacher).resolve()
    assert Path(settings["init"]).parent == Path("first").resolve()
