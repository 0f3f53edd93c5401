"""The paper's runs on PACS, by the real commands. All is kept in `--work`, so the stage resumes."""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gpu.limited import OUT_OF_TIME
from benchmarks.gpu.record import StageRecord
from benchmarks.replication.comparison import comparisons
from benchmarks.replication.display import show
from featcache.datasets.sources import list_dataset
from featcache.hashing import digest

_OF_THE_NETWORK = ("dataset", "backbone", "weights", "image_size", "device", "precision")
_OF_THE_RECIPE = ("steps", "batch_size", "eval_every", "gt_view")
# Before the stage is killed: for the runs to save, and for this process to report them.
SECONDS_TO_SAVE, SECONDS_TO_REPORT = 15, 4


class Commands:
    """Runs `dccl`, and keeps a list of every command's time and memory."""

    def __init__(self, folder: Path, deadline: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._list = folder / "commands.jsonl"
        self._deadline = deadline

    def history(self) -> list[dict[str, Any]]:
        lines = self._list.read_text().splitlines() if self._list.exists() else []
        return [json.loads(line) for line in lines]

    def finish(self, commands: dict[str, list[str]]) -> set[str]:
        """Runs, side by side, those that are not done yet. Gives their outcomes."""
        done = {entry["name"] for entry in self.history() if entry["outcome"] == "done"}
        left = [name for name in commands if name not in done]
        if left and time.monotonic() > self._deadline - SECONDS_TO_SAVE:
            return {"out of time"}
        with ThreadPoolExecutor(len(commands)) as pool:
            return set(pool.map(lambda name: self._run(name, commands[name], len(left)), left))

    def _run(self, name: str, words: list[str], at_once: int) -> str:
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(self._folder / "kernels")}
        if at_once > 1:
            share = str(max(1, os.cpu_count() // at_once))
            variables |= {"OMP_NUM_THREADS": share, "TORCHINDUCTOR_COMPILE_THREADS": share}
        started = time.monotonic()
        with tempfile.NamedTemporaryFile() as peaks:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "benchmarks.gpu.command", peaks.name, *words],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            echo = threading.Thread(target=_echo, args=(process, name, started), daemon=True)
            echo.start()
            outcome = self._wait(process)
            entry = {"name": name, "outcome": outcome, "at_once": at_once}
            entry |= {"seconds": time.monotonic() - started, **json.loads(peaks.read() or "{}")}
        echo.join(1)  # a killed run's compilers may hold the pipe open
        with self._list.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        return outcome

    def _wait(self, process: subprocess.Popen[str]) -> str:
        try:
            return "failed" if process.wait(self._seconds_until(SECONDS_TO_SAVE)) else "done"
        except subprocess.TimeoutExpired:
            process.terminate()  # a run saves after its current step
        try:
            process.wait(self._seconds_until(SECONDS_TO_REPORT))
        except subprocess.TimeoutExpired:
            process.kill()
        return "out of time" if process.wait() else "done"

    def _seconds_until(self, margin: float) -> float | None:
        return None if math.isinf(self._deadline) else self._deadline - margin - time.monotonic()


def run_paper(options: Namespace, deadline: float, record: StageRecord) -> None:
    if options.dataset is None:
        sys.exit("paper: it needs PACS. Send the pieces of `make pieces`, or give --dataset.")
    network, recipe = _flags(options, _OF_THE_NETWORK), _flags(options, _OF_THE_RECIPE)
    folder = options.work / f"paper-{digest(network)[:10]}"
    setting = digest(recipe)[:10]
    network.append(f"--cache-dir={folder / 'caches'}")
    runs = folder / f"runs-{setting}"
    train = ["train", "--use-cache", *network, *recipe, f"--out={runs}"]
    train += _flags(options, ("compile",)) + ["--cuda-graphs"] * options.cuda_graphs
    domains = options.test_domain or list_dataset(str(options.dataset), Path(), quiet=True).domains

    commands = Commands(folder, deadline)
    outcomes = commands.finish({"build": ["cache", "build", *network]})
    if outcomes <= {"done"}:
        outcomes = commands.finish(
            {f"{domain} {setting}": [*train, f"--test-domain={domain}"] for domain in domains}
        )
    record.add(commands=commands.history())
    if any(runs.glob("*/settings.json")):
        _report(runs, record)
    if "failed" in outcomes:
        sys.exit(1)
    if "out of time" in outcomes:
        print("Stopped in time, and saved. The same command resumes.")
        sys.exit(OUT_OF_TIME)


def _flags(options: Namespace, names: tuple[str, ...]) -> list[str]:
    flags = []
    for name in names:
        value, flag = getattr(options, name), name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            flags.append(f"--{flag}={value}")
    return flags


def _echo(process: subprocess.Popen[str], name: str, started: float) -> None:
    for line in process.stdout:
        sys.stdout.write(f"[{name.split()[0]} {time.monotonic() - started:.0f} s] {line}")


def _report(runs: Path, record: StageRecord) -> None:
    """The runs' records go home without their weights, for reports and pictures."""
    with zipfile.ZipFile(record.folder / "runs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(runs.glob("*/*.json*")):
            archive.write(path, path.relative_to(runs))
    for comparison in comparisons(runs):
        record.add(held_out_percent=comparison["held_out_percent"]["ours"])
        show(comparison)
