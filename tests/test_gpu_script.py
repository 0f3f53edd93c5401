"""`benchmarks/gpu.sh` and the speed benchmark, on the CPU at a tiny size."""

import contextlib
import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks import figures, workload
from benchmarks.gpu import stages
from benchmarks.gpu.__main__ import main as run_script
from benchmarks.gpu.limited import run_limited
from benchmarks.gpu.options import STAGES, parse
from benchmarks.gpu.record import StageRecord
from benchmarks.gpu.wheels import unpack_missing
from benchmarks.speed import steps
from benchmarks.speed.__main__ import main as run_benchmark
from tests.sweeps.waiting import has_ended, until

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu.sh"
TINY = [
    *("--backbone=test_resnet", "--image-size=32", "--images=56", "--batch-size=2", "--steps=2"),
    *("--eval-every=2", "--rounds=1", "--device=cpu", "--precision=fp32", "--out=."),
]
BORROWED_MACHINE = """
import importlib.metadata, sys

sys.modules.update(dict.fromkeys(["dask", "distributed", "zarr", "psutil", "cryptography"]))
discover = importlib.metadata.Distribution.discover
importlib.metadata.Distribution.discover = lambda **wanted: (
    one for one in discover(**wanted) if one.name not in ("dccl", "dask", "zarr")
)
"""


@pytest.fixture
def _one_process(monkeypatch):
    for module in (workload, steps):  # a process takes seconds to start
        monkeypatch.setattr(module, "new_process", ThreadPoolExecutor)


def recorded():
    return json.loads(Path("gpu.json").read_text())


def test_the_script_needs_neither_dask_nor_an_installed_project(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BORROWED_MACHINE)
    environment = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    subprocess.run([SCRIPT, "run", "tests", *TINY], env=os.environ | environment, check=True)
    tests, run = recorded().values()
    assert tests["outcome"] == run["outcome"] == "done"
    assert tests["skipped"] > tests["failed"] == 0
    assert run["steps"] == run["progress"]["steps"] == 2
    assert "dask" not in run["machine"]["versions"]
    assert "== run, on cpu" in Path("gpu.log").read_text()


@pytest.mark.usefixtures("_one_process")
def test_each_timing_stage_records_its_figures(tmp_path, monkeypatch):
    # Traced, but without the minutes that generating kernels takes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    for stage in parse([*STAGES.keys() - {"tests"}, *TINY]).stages:
        StageRecord(tmp_path, stage).begin()
        stages.measure(stage, tmp_path, parse([*TINY, "--ratio-steps=3"]))
    found = recorded()
    assert all(found[stage]["seconds_a_step"] > 0 for stage in ("eager", "compiled", "graphs"))
    assert found["eager"]["beside_others"]["over_cached"]["plain"] > 0
    assert found["graphs"]["cuda_graphs"] is False
    assert found["profile"].keys() >= {"eager", "compiled"}
    assert "convolution" in Path("profile.txt").read_text()
    assert found["build"]["views_a_second"] * found["build"]["seconds"] == pytest.approx(280, 0.01)
    assert found["run"]["steps"] == 2
    ours, plain = found["ratio"]["cached_run"], found["ratio"]["plain_run"]
    assert ours["steps"] == plain["steps"] == 3
    ratio = plain["seconds"] / ours["seconds"]
    assert found["ratio"]["plain_over_cached"] == pytest.approx(ratio, 0.01)


def test_a_command_out_of_time_says_so_and_keeps_earlier_figures(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPT.parents[1]))  # as the script does
    earlier = StageRecord(tmp_path, "build")
    earlier.begin()
    earlier.add(seconds=3)
    assert run_script(["run", "ratio", "--within=1", *TINY]) == 1
    assert capsys.readouterr().out.endswith("run       out of time\nratio     not started\n")
    assert recorded()["run"]["outcome"] == "out of time"
    assert recorded()["build"]["seconds"] == 3


@pytest.mark.parametrize(("ending", "outcome"), [("wait", "out of time"), ("exit 3", "failed")])
def test_a_stage_ends_with_the_processes_that_it_started(tmp_path, ending, outcome):
    command, log = ["sh", "-c", f"sleep 60 >&- 2>&- & echo $!; {ending}"], tmp_path / "log"
    assert run_limited(command, os.environ, 1, log) == outcome
    with contextlib.suppress(psutil.NoSuchProcess):
        sleeper = psutil.Process(int(log.read_text()))
        until(lambda: has_ended(sleeper), seconds=5)


@pytest.mark.parametrize(
    ("word", "complaint"),
    [("eagre", "no stage 'eagre'"), ("--limit=600", "at most 470"), ("--rounds=0", "above 0")],
)
def test_a_mistake_is_refused_before_any_stage(capsys, word, complaint):
    with pytest.raises(SystemExit):
        run_script([*TINY, word])
    assert complaint in capsys.readouterr().err
    assert not Path("gpu.json").exists()


def test_only_the_wheels_that_the_machine_lacks_are_unpacked(tmp_path):
    for package in ("huggingface_hub", "lacking"):
        with zipfile.ZipFile(f"{package}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{package}.py", "")
    assert unpack_missing(tmp_path, tmp_path / "site") == ["lacking"]
    assert [path.name for path in Path("site").iterdir()] == ["lacking.py"]


def test_peak_memory_is_known_without_vmhwm(tmp_path, monkeypatch):
    exact = figures.peak_memory()
    monkeypatch.setattr(figures, "STATUS", tmp_path / "status")
    figures.STATUS.write_text("VmRSS: 1 kB\n")
    assert 0.9 * exact < figures.peak_memory() < 100 * exact


@pytest.mark.usefixtures("_one_process")
def test_the_speed_benchmark_runs():
    run_benchmark(TINY)
    found = json.loads(Path("speed-cpu-fp32.json").read_text())
    assert set(found["step"]["seconds"]) == {"plain", "plain_alone", "live", "cached", "floor"}
    assert found["cached_run"]["steps"] == found["plain_run"]["steps"] == 2
    assert found["build"]["share_of_bare_rate"] > 0
