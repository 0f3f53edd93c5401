"""`benchmarks/gpu.sh` and the speed benchmark, on the CPU at a tiny size."""

import contextlib
import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import figures, workload
from benchmarks.gpu import paper, stages
from benchmarks.gpu.__main__ import main as run_script
from benchmarks.gpu.limited import run_limited
from benchmarks.gpu.options import STAGES, parse
from benchmarks.gpu.pack import main as pack
from benchmarks.gpu.record import StageRecord
from benchmarks.gpu.wheels import WITH_THEIR_NEEDS, unpack_missing
from benchmarks.speed import steps
from benchmarks.speed.__main__ import main as run_benchmark
from featcache.datasets.catalogue import CATALOGUE
from tests.pictures import picture
from tests.sweeps.waiting import has_ended, until

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu.sh"
SIZES = [
    *("--backbone=test_resnet", "--image-size=32", "--images=56", "--batch-size=2", "--steps=2"),
    *("--eval-every=2", "--rounds=1", "--device=cpu", "--precision=fp32", "--out=."),
]
TINY = [*SIZES, "--pieces=pieces", "--work=work"]
BORROWED_MACHINE = """
import importlib.metadata, sys

sys.modules.update(dict.fromkeys({modules!r}))
discover = importlib.metadata.Distribution.discover
importlib.metadata.Distribution.discover = lambda **wanted: (
    found for found in discover(**wanted) if found.name not in {packages!r}
)
"""


def with_their_needs(requirements):
    found, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        requirement = waiting.pop()
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name not in found and (not marker or marker.evaluate({"extra": ""})):
            found.add(name)
            waiting += map(Requirement, metadata.requires(name) or [])
    return found


@pytest.fixture
def borrowed_machine(tmp_path):
    """The variables of a Python that has only torch, torchvision and what the wheels bring."""
    there = with_their_needs(["torch", "torchvision", *WITH_THEIR_NEEDS]) | {"timm"}
    lacking = {
        module: names
        for module, names in metadata.packages_distributions().items()
        if not any(canonicalize_name(name) in there or "nvidia" in name for name in names)
    }
    modules = lacking.keys() - {"cli", "featcache", "trainer", "benchmarks", "tests"}
    assert modules >= {"dask", "zarr", "sklearn", "matplotlib"}
    packages = {name for names in lacking.values() for name in names}
    site = tmp_path / "borrowed"
    site.mkdir()
    text = BORROWED_MACHINE.format(modules=modules, packages=packages)
    (site / "sitecustomize.py").write_text(text)
    own = {"PYTHON": sys.executable, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    return os.environ | own


@pytest.fixture
def packed(tmp_path, tiny):
    """PACS's domains and classes, in several pieces."""
    rng = np.random.default_rng(0)
    pacs = CATALOGUE["PACS"]
    for domain, name, number in itertools.product(pacs.counts, pacs.class_names, range(2)):
        path = tmp_path / "images" / domain / name / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture("disc", (200, 0, 0), rng).save(path)
    network = ["--backbone=test_resnet", f"--weights={tiny['weights']}"]
    pack(["--dataset=images", *network, "--no-wheels", "--pieces=pieces", "--piece-bytes=500000"])
    return tmp_path / "pieces"


@pytest.fixture
def _one_process(monkeypatch):
    for module in (workload, steps):  # a process takes seconds to start
        monkeypatch.setattr(module, "new_process", ThreadPoolExecutor)


def recorded():
    return json.loads(Path("gpu.json").read_text())


def test_the_script_needs_only_torch_and_what_is_packed(borrowed_machine, packed):
    shutil.rmtree("images")
    words = [SCRIPT, "run", "paper", "tests", "--test-domain=photo", "--test-domain=sketch", *TINY]
    subprocess.run(words, env=borrowed_machine, check=True)
    tests, paper, run = recorded().values()
    assert tests["outcome"] == paper["outcome"] == run["outcome"] == "done"
    assert tests["skipped"] > tests["failed"] == 0
    assert paper["held_out_percent"].keys() == {"photo", "sketch"}
    assert [command["at_once"] for command in paper["commands"]] == [1, 2, 2]
    with zipfile.ZipFile("runs.zip") as records:
        results = [
            json.loads(records.read(name)) for name in records.namelist() if "result" in name
        ]
    assert [(result["dataset"], result["anchors"]) for result in results] == [("PACS", "cache")] * 2
    assert run["steps"] == run["progress"]["steps"] == 2
    assert "dask" not in run["machine"]["versions"]
    assert "== run, on cpu" in Path("gpu.log").read_text()


def test_a_command_that_is_out_of_time_saves_and_the_next_goes_on(shared_cache, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPT.parents[1]))
    train = ["train", f"--cache={shared_cache}", "--test-domain=red", "--device=cpu"]
    train = {"red": [*train, "--steps=40", "--eval-every=1", "--batch-size=2", "--selection=last"]}

    def time_is_up_at_the_first_checkpoint(self, margin):
        until(lambda: any(Path("runs").glob("*/checkpoint.safetensors")), seconds=120)
        return 0 if margin == paper.SECONDS_TO_SAVE else 60

    commands = paper.Commands(Path("work"), math.inf)
    with monkeypatch.context() as patch:
        patch.setattr(paper.Commands, "_seconds_until", time_is_up_at_the_first_checkpoint)
        assert commands.finish(train) == {"out of time"}
    assert commands.finish(train) == {"done"}
    assert commands.finish(train) == set()
    (result,) = Path("runs").glob("*/result.json")
    assert 0 < json.loads(result.read_text())["resumed_from"] < 40
    assert [entry["outcome"] for entry in commands.history()] == ["out of time", "done"]


def test_pieces_that_are_missing_or_damaged_are_named(packed):
    assert max(piece.stat().st_size for piece in packed.iterdir()) == 500_000
    (packed / "piece-00").unlink()
    (packed / "piece-02").write_bytes((packed / "piece-01").read_bytes())
    with pytest.raises(SystemExit, match=r"piece-00, piece-02\. Send them again"):
        run_script(TINY)
    (packed / "pieces.json").unlink()
    with pytest.raises(SystemExit, match=r"pieces\.json is missing"):
        run_script(TINY)
    assert not Path("work").exists()


def test_the_papers_runs_follow_the_eager_step_where_there_are_real_images():
    assert parse([*TINY, "--dataset=PACS"]).stages[:3] == ["tests", "eager", "paper"]
    assert "paper" not in parse(TINY).stages


@pytest.mark.usefixtures("_one_process")
def test_each_timing_stage_records_its_figures(tmp_path, monkeypatch):
    # Traced, but without the minutes that generating kernels takes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    for stage in parse([*STAGES.keys() - {"tests", "paper"}, *TINY]).stages:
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
    run_benchmark(SIZES)
    found = json.loads(Path("speed-cpu-fp32.json").read_text())
    assert set(found["step"]["seconds"]) == {"plain", "plain_alone", "live", "cached", "floor"}
    assert found["cached_run"]["steps"] == found["plain_run"]["steps"] == 2
    assert found["build"]["share_of_bare_rate"] > 0
