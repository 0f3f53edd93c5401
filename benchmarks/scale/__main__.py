"""Both stages at DomainNet's size. A test of scale, never of accuracy: the pictures are noise.

OMP_NUM_THREADS=1 python -m benchmarks.scale --lists FOLDER
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import indexing, workload
from benchmarks.figures import RESULTS, keep
from benchmarks.scale import stand_in
from benchmarks.scale.stand_in import DOMAINNET, Names

BACKBONE = "test_vit"
# Without pixels, as DomainNet's cache is at 224 px, so a run decodes its images.
BUILD = ["--backbone", BACKBONE, "--image-size", "16", "--views", "1", "--no-pixels"]
TRAIN = ["--use-cache", "--test-domain", "clipart", "--steps", "10"]

Figures = dict[str, Any]


def stand_in_at(data_dir: Path, names: Names) -> Path:
    """A stand-in that an earlier call left there is used again."""
    root = data_dir / DOMAINNET.folders[0]
    if not root.exists():
        partial = data_dir / ".partial"
        shutil.rmtree(partial, ignore_errors=True)
        stand_in.write_stand_in(partial, names)
        partial.rename(root)
    return root


def index_times(tenth: Path, whole: Path) -> Figures:
    """The tenth is timed on both sides of the whole, since a machine's speed wanders."""
    first, full, last = map(indexing.measure, (tenth, whole, tenth))

    def seconds(figures: Figures) -> float:
        return figures["listing_seconds"] + figures["indexing_seconds"]

    return {
        "tenth": [first, last],
        "whole": full,
        "ratio": seconds(full) / statistics.fmean([seconds(first), seconds(last)]),
        "cpu_ratio": full["cpu_seconds"]
        / statistics.fmean([first["cpu_seconds"], last["cpu_seconds"]]),
    }


def timed(arguments: list[str], folder: Path) -> Figures:
    """Seconds from the start of the command's process to its first step, and to its end."""
    record = folder / "moments.json"
    command = [sys.executable, "-m", "benchmarks.scale.timed_command", str(record), *arguments]
    started = time.time()
    # Standard output is for the figures, and a run's accuracy on noise is none.
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    moments = json.loads(record.read_text())
    for moment in moments.values():
        moment["seconds"] = moment.pop("clock") - started
    return moments


def both_stages(data_dir: Path, scratch: Path, runs: int) -> Figures:
    weights = workload.write_random_weights(BACKBONE, scratch / "weights.safetensors")
    shared = ["--dataset", DOMAINNET.name, "--data-dir", str(data_dir), "--device", "cpu"]
    shared += ["--cache-dir", str(scratch / "caches")]
    build = timed(["cache", "build", *shared, *BUILD, "--weights", str(weights)], scratch)
    return {
        "build": build["end"],
        "runs": [
            timed(["train", *shared, *TRAIN, "--out", str(scratch / f"runs{number}")], scratch)
            for number in range(runs)
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lists", type=Path, required=True, help="of <domain>_<train|test>.txt")
    parser.add_argument("--folder", type=Path, help="keeps the pictures, for the next time")
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()

    listed = stand_in.listed_names(options.lists)
    if len(stand_in.classes_of(listed)) != DOMAINNET.classes:
        parser.error(f"The lists in {options.lists} do not name DomainNet's classes.")
    names = stand_in.filled_in(listed)
    figures: Figures = {
        "pictures": f"noise, {stand_in.SIDE} px",
        "real_names": {domain: len(paths) for domain, paths in listed.items()},
        "flags": {"build": " ".join(BUILD), "train": " ".join(TRAIN)},
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        every_tenth = {domain: paths[::10] for domain, paths in names.items()}
        tenth = stand_in_at(folder / "tenth", every_tenth)
        whole = stand_in_at(folder / "full", names)
        figures["index"] = index_times(tenth, whole)
        figures |= both_stages(whole.parent, Path(scratch), options.runs)
    keep("scale", figures, folder=options.results)


if __name__ == "__main__":
    main()
