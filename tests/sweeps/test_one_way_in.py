"""A sweep resolves its rows as `dccl train` does, and a job resolves them again."""

import cProfile
import pstats
from pathlib import Path

import pytest
from PIL import Image

from trainer.jobs import process
from trainer.jobs.job import Job
from trainer.sweeps.definition import read_sweep
from trainer.sweeps.plan import plan_sweep

METHOD = """\
from dataclasses import dataclass
from trainer import Swad, option

class Own(Swad):
    @dataclass(frozen=True)
    class Config:
        alpha: float = option(1.0, minimum=0)
"""
VERSIONED = METHOD + "    results_version = 1"


@pytest.mark.slow
def test_train_and_sweep_both_refuse_to_guess_between_caches(dccl, shapes, tiny, sweep_file):
    first = dccl("cache", "build", "--json", dataset=shapes, views=2, probes=3, **tiny).json
    dccl("cache", "build", dataset=shapes, views=3, probes=1, **tiny)
    path = sweep_file("use_cache = true")
    for command in (["train", "--use-cache"], ["sweep", path, "--dry-run"]):
        assert "Several caches fit" in dccl(*command, fails=True).err
    (cache,) = dccl("sweep", path, "--dry-run", "--json", probes=3).json["caches"]
    assert cache["path"] == str(Path(first["path"]).absolute())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"probe_init": True}, "one linear layer, unlike pcl's"),
        ({"algorithm": "own.py"}, "rate_factors for no parameter"),
        ({"algorithm": "pcl", "batch_size": 1, "dataset": "two"}, "needs two images a step"),
        ({"algorithm": "erm++", "batch_size": 1, "dataset": "two"}, "needs two images a step"),
    ],
)
def test_planning_refuses_what_a_job_would(dccl, shapes, tiny, flags, message):
    slip = "    def __init__(self, *given):\n        super().__init__(*given)\n"
    slip += "        self.rate_factors = {'x': 2}"
    Path("own.py").write_text(METHOD + slip)
    Path("two").mkdir()
    for domain in ("red", "blue"):
        Path("two", domain).symlink_to(shapes / domain)
    flags = tiny | {"dataset": shapes} | flags
    assert message in dccl("sweep", "main", "--dry-run", fails=True, **flags).err


def test_planning_refuses_a_damaged_cache(dccl, shapes, tiny, sweep_file):
    cache = Path(dccl("cache", "build", "--json", dataset=shapes, views=1, **tiny).json["path"])
    shard = next(cache.glob("tables/pixels.zarr/c*"))
    shard.write_bytes(shard.read_bytes()[::-1])
    assert (
        "is damaged" in dccl("sweep", sweep_file("use_cache = true"), "--dry-run", fails=True).err
    )


def test_an_option_reaches_the_rows_whose_method_has_it(dccl, shapes, tiny, sweep_file):
    Path("own.py").write_text(METHOD)
    path = sweep_file("test_domain = 'red'\n[grid]\nalgorithm = ['erm', 'own.py']\nalpha = [0, 2]")
    flags = tiny | {"dataset": shapes}
    jobs = dccl("sweep", path, "--dry-run", "--json", **flags).json["jobs"]
    assert [job["settings"].get("alpha") for job in jobs] == [None, 0, 2]
    assert len(dccl("sweep", path, "--dry-run", "--json", set="alpha=3", **flags).json["jobs"]) == 2
    assert "at least 0" in dccl("sweep", path, set="alpha=-1", fails=True, **flags).err
    assert "no setting 'alpha'" in dccl("sweep", path, algorithm="erm", fails=True, **flags).err


@pytest.mark.slow
def test_the_work_of_planning_grows_with_the_jobs_alone(tiny, sweep_file):
    def calls(domains):
        for number in range(5 * domains):
            path = Path(f"d{domains}", f"site{number // 5}", f"class{number % 2}", f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4), number).save(path)
        sweep = read_sweep(sweep_file("use_cache = true"), tiny | {"dataset": f"d{domains}"})
        with cProfile.Profile() as profile:
            assert len(plan_sweep(sweep, str).runs) == domains
        return pstats.Stats(profile).total_calls

    _, few, some, many = map(calls, (2, 10, 50, 130))
    assert (many - some) / 80 < 1.2 * (some - few) / 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (METHOD, METHOD + "# a thought"),
        (METHOD, METHOD + "def half_written("),
        (VERSIONED, VERSIONED.replace("1.0", "5.0")),
    ],
    ids=["comment", "broken", "default"],
)
def test_a_job_whose_method_was_edited_is_dropped(
    dccl, shapes, tiny, brief, sweep_file, monkeypatch, before, after
):
    monkeypatch.setattr(process, "_stop_with_the_worker", lambda _: None)  # there is none
    Path("own.py").write_text(before)
    flags = tiny | brief | {"dataset": str(shapes), "test_domain": "red"}
    plan = plan_sweep(read_sweep(sweep_file("[grid]\nalgorithm = ['own.py', 'erm']"), flags), str)
    for job, order in plan.runs.items():
        job.write_order(order)
    Path("own.py").write_text(after)
    assert [process.main(job) for job in Job.all_in(Path("runs").absolute())] == [0, 0]
    assert [job["state"] for job in dccl("status", "--json").json["jobs"]] == ["finished"]
    assert len(list(Path("runs").glob("[!.]*"))) == 1
    assert "own@" not in dccl("report").out


def test_options_are_checked_beside_all_of_their_rows_settings(dccl, shapes, tiny, sweep_file):
    rule = """\
        temperature: float = 0.1
        def __post_init__(self):
            if self.alpha > 10 * self.temperature:
                raise ValueError("too cold")
"""
    Path("own.py").write_text(METHOD + rule)
    path = sweep_file("algorithm = 'own.py'\ntest_domain = 'red'\n[grid]\nalpha = [2, 3]")
    flags = tiny | {"dataset": shapes}
    assert (
        len(dccl("sweep", path, "--dry-run", "--json", temperature=0.5, **flags).json["jobs"]) == 2
    )
    assert "too cold" in dccl("sweep", path, "--dry-run", fails=True, **flags).err
