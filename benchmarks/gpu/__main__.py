"""Runs each stage in a process of its own, so that a failure or a hang costs that stage alone."""

import math
import os
import signal
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu import pieces
from benchmarks.gpu.limited import run_limited
from benchmarks.gpu.options import parse
from benchmarks.gpu.record import StageRecord
from benchmarks.gpu.wheels import unpack_missing

_STAGES = "benchmarks.gpu.stages"


def main(words: Sequence[str]) -> int:
    options = parse(words)
    deadline = time.monotonic() + (options.within or math.inf)
    try:
        words = [*_flags_for_pieces(options), *words]  # the user's come last, and so win
    except pieces.PiecesError as error:
        sys.exit(str(error))
    options = parse(words)
    options.out.mkdir(parents=True, exist_ok=True)
    outcomes = dict.fromkeys(options.stages, "not started")
    with tempfile.TemporaryDirectory(prefix="dccl-gpu-", ignore_cleanup_errors=True) as scratch:
        if unpacked := unpack_missing(options.wheels, Path(scratch, "site")):
            print(f"From {options.wheels}: {', '.join(unpacked)}", flush=True)
        for stage in options.stages:
            started = time.monotonic()
            if started >= deadline:
                break
            ends = deadline if stage == "paper" else min(deadline, started + options.limit)
            record = StageRecord(options.out, stage)
            record.begin()
            outcomes[stage] = run_limited(
                [sys.executable, "-P", "-m", _STAGES, stage, scratch, str(ends), *words],
                _environment(Path(scratch)),
                None if math.isinf(ends) else ends - started,
                options.out / "gpu.log",
            )
            record.add(outcome=outcomes[stage], stage_seconds=time.monotonic() - started)
    for stage, outcome in outcomes.items():
        print(f"{stage:10}{outcome}")
    return int(set(outcomes.values()) != {"done"})


def _flags_for_pieces(options: Namespace) -> list[str]:
    if not pieces.were_sent(options.pieces):
        return []
    folder = pieces.joined(options.pieces, options.work)
    places = {
        "--wheels": folder / pieces.WHEELS,
        "--dataset": folder / pieces.DATASET,
        "--weights": folder / pieces.weights_name(options.backbone),
    }
    return [f"{flag}={place}" for flag, place in places.items() if place.exists()]


def _environment(scratch: Path) -> dict[str, str]:
    paths = [os.environ.get("PYTHONPATH"), str(scratch / "site")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # a strange machine's plugins
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(scratch),  # a killed stage leaves nothing, and Inductor starts with no cache
    }


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the stage ends with the script
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.exit(main(sys.argv[1:]))
