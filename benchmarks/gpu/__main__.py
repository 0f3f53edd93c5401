"""Runs each stage in a process of its own, so that a failure or a hang costs that stage alone."""

import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.limited import run_limited
from benchmarks.gpu.options import parse
from benchmarks.gpu.record import StageRecord
from benchmarks.gpu.wheels import unpack_missing


def main(words: Sequence[str]) -> int:
    options = parse(words)
    deadline = time.monotonic() + (options.within or math.inf)
    options.out.mkdir(parents=True, exist_ok=True)
    outcomes = dict.fromkeys(options.stages, "not started")
    with tempfile.TemporaryDirectory(prefix="dccl-gpu-", ignore_cleanup_errors=True) as work:
        if unpacked := unpack_missing(options.wheels, Path(work, "site")):
            print(f"From {options.wheels}: {', '.join(unpacked)}", flush=True)
        for stage in options.stages:
            started = time.monotonic()
            if started >= deadline:
                break
            record = StageRecord(options.out, stage)
            record.begin()
            outcomes[stage] = run_limited(
                [sys.executable, "-P", "-m", "benchmarks.gpu.stages", stage, work, *words],
                _environment(Path(work)),
                min(options.limit, deadline - started),
                options.out / "gpu.log",
            )
            record.add(outcome=outcomes[stage], stage_seconds=time.monotonic() - started)
    for stage, outcome in outcomes.items():
        print(f"{stage:10}{outcome}")
    return int(set(outcomes.values()) != {"done"})


def _environment(work: Path) -> dict[str, str]:
    paths = [os.environ.get("PYTHONPATH"), str(work / "site")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # a strange machine's plugins
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(work),  # a killed stage leaves nothing, and Inductor starts with no cache
    }


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the stage ends with the script
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.exit(main(sys.argv[1:]))
