"""Jobs on a cluster that the command starts, and on somebody else's."""

import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from distributed import LocalCluster

from tests.sweeps.waiting import has_ended, job_processes, until
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.jobs.backlog import Backlog
from trainer.jobs.job import Job
from trainer.runs.folder import RunFolder
from trainer.runs.run import upgraded

pytestmark = pytest.mark.slow

FAULTY_METHOD = """\
from trainer.methods.base import Method

class Faulty(Method):
    def forward(self, encode, batch):
        raise ArithmeticError("[red]no luck")
"""
SWEEP = """\
dataset = "shapes"
use_cache = true
views = 1
test_domain = "red"
[grid]
algorithm = ["faulty.py", "dccl"]
"""


def test_a_failure_stops_nothing_else_and_nothing_is_done_twice(
    dccl, shapes, tiny, brief, sweep_file
):
    Path("faulty.py").write_text(FAULTY_METHOD)
    Path("trainer.py").write_text("raise SystemExit('a module of the user')")
    path, flags = sweep_file(SWEEP), tiny | brief

    first = dccl("sweep", path, "--json", workers=2, fails=True, **flags)
    failed, finished = first.json["jobs"]
    assert (failed["state"], finished["state"]) == ("failed", "finished")
    assert "1 of 2 runs did not finish" in first.err
    assert "Traceback" in Path(failed["log"]).read_text()
    assert "failed: ArithmeticError: [red]no luck" in dccl("status", "runs").out
    assert len(list(Path("caches").iterdir())) == 1

    run = Path(finished["path"])
    order = Job.training(RunFolder(run)).read_order()
    assert order.record.items() <= upgraded(RunFolder(run).read_settings()).items()

    logs = {log: log.read_text() for log in Path("runs").rglob("log.txt")}
    again = dccl("sweep", path, algorithm="dccl", **flags)
    assert f"{100 * finished['test_accuracy']:.1f}" in again.out
    assert "dccl report" in again.out
    assert {log: log.read_text() for log in Path("runs").rglob("log.txt")} == logs
    assert len(logs) == 3

    backlog = Backlog(Path("service"))
    backlog.add(Job.all_in(Path("runs")))
    run.rename("archived")
    assert backlog.unfinished() == []
    assert run.name not in dccl("status", "runs").out
    (row,) = dccl("report", "runs", "--json").json["tables"][0]["rows"]
    assert row["label"].startswith("faulty")


def test_ctrl_c_stops_the_running_job_with_a_checkpoint(dccl, command_line, endless, sweep_file):
    command = command_line("sweep", sweep_file("[grid]\nseed = [0, 1]"), **endless)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as sweep:
        try:
            until(lambda: any(path.stat().st_size for path in Path().glob("runs/*/metrics.jsonl")))
            (process,) = job_processes(sweep.pid)
            counts = dccl("status", "runs", "--json").json["counts"]
        finally:
            os.killpg(sweep.pid, signal.SIGINT)  # as a terminal does
        messages = sweep.communicate(timeout=300)[1]

    assert (counts["running"], counts["queued"]) == (1, 1)
    assert sweep.returncode == 130
    assert "Traceback" not in messages
    assert has_ended(process)
    (log,) = Path().glob("runs/.jobs/*/log.txt")
    assert "and saved" in log.read_text()
    assert dccl("status", "runs", "--json").json["counts"]["interrupted"] == 2


def test_any_cluster_serves_and_a_job_waits_for_a_locked_folder(dccl, shared_cache, brief):
    flags = brief | {"cache": shared_cache, "test_domain": "red", "precision": "auto"}
    folder = resolve(TrainSettings(**flags))[-1].folder
    job = Job.training(folder)
    seen = []

    def hold_the_folder(scheduler):
        with folder.locked():
            until(lambda: any(worker.long_running for worker in scheduler.workers.values()))
            seen.append(job.log.exists())

    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        holder = threading.Thread(target=hold_the_folder, args=[cluster.scheduler])
        holder.start()
        (result,) = dccl("train", "--json", scheduler=cluster.scheduler_address, **flags).json
        holder.join()

    assert seen == [False]
    assert Path(result["path"]) == folder.path.absolute()
    assert (result["anchors"], result["steps_run"]) == ("cache", 4)


def test_train_spreads_its_held_out_domains_over_workers(dccl, shapes, tiny, brief):
    shutil.rmtree(shapes / "green")
    flags = tiny | brief | {"dataset": shapes, "algorithm": "erm"}
    spread = dccl("train", "--json", workers=2, **flags).json
    workers = {job.log.read_text().splitlines()[0].split()[-1] for job in Job.all_in(Path("runs"))}
    assert len(workers) == 2
    again = dccl("train", "--json", **flags)
    assert again.err.count("Already finished") == 2
    assert [run["test_accuracy"] for run in again.json] == [run["test_accuracy"] for run in spread]
