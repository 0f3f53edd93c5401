"""A tiny dataset, the runs that it gives without faults, and the ways to cut a command short."""

import json
import os
import shutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from random import Random

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

from benchmarks.faults import commands
from benchmarks.faults.disk import Disk
from benchmarks.faults.outcome import Detection

INTERRUPTIONS = ("kill", "kill_in_a_write", "fill_the_disk", "use_up_the_inodes")
RUNS = Path("runs")

_SCORES = ("val_accuracy", "val_loss", "test_accuracy", "selected_steps", "steps_run")


@dataclass(frozen=True)
class Bench:
    """Every trial works in one folder of the disk, which is laid out anew for it."""

    disk: Disk

    def begin(self, template: Path | None = None) -> None:
        work = self.disk.path / "work"
        os.chdir(self.disk.path)
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(template, work) if template else work.mkdir()
        os.chdir(work)

    def keep(self, name: str) -> Path:
        """The working folder as it is now, as a template."""
        return shutil.copytree(Path.cwd(), self.disk.path / name)

    @cached_property
    def training(self) -> tuple[object, ...]:
        """The command of two runs, each with one of two domains held out."""
        images = noise(self.disk.path / "images", 24, domains=2)
        return (
            *("train", "--json", "--dataset", images, "--algorithm", "swad"),
            *("--backbone", "test_resnet", "--weights", random_weights(self.disk.path)),
            *("--image-size", 16, "--steps", 4, "--eval-every", 2, "--batch-size", 4),
            *("--device", "cpu", "--precision", "fp32"),
        )

    @cached_property
    def finished(self) -> Path:
        """The template of both runs, finished."""
        self.begin()
        commands.succeeding(*self.training)
        return self.keep("finished")

    @cached_property
    def results(self) -> dict[str, object]:
        return results_in(self.finished / RUNS)

    def interrupt(
        self, fault: str, words: Sequence[object], disk_use: "DiskUse", rng: Random
    ) -> tuple[Detection, str]:
        """Run a command under a fault. HARMLESS means that it claims to have done its work."""
        if fault.startswith("kill"):
            die, limit, number = {
                "kill": (commands.die_at_change, disk_use.changes, signal.SIGKILL),
                "kill_in_a_write": (commands.die_at_byte, disk_use.largest_file, signal.SIGXFSZ),
            }[fault]
            code = commands.forked(words, partial(die, rng.randrange(limit)))
            verdicts = {0: Detection.HARMLESS, -number: Detection.TOLD}
            return verdicts.get(code, Detection.UNCLEAR), f"exit code {code}"
        with self.disk.with_space_for(**disk_use.too_little(fault, rng)):
            answer = commands.dccl(*words)
        if answer.code == 0:
            return Detection.HARMLESS, answer.err
        error = answer.err.partition("Error: ")[2]
        is_clear = disk_use.target in error and "Free space" in error and ".partial" not in error
        return Detection.TOLD if answer.code and is_clear else Detection.UNCLEAR, answer.err


@dataclass(frozen=True)
class DiskUse:
    """What a command takes of the disk, which bounds where its faults are drawn."""

    target: str
    changes: int
    files: int
    size: int
    largest_file: int

    def too_little(self, fault: str, rng: Random) -> dict[str, int]:
        if fault == "use_up_the_inodes":
            return {"files": rng.randrange(self.files)}
        return {"size": rng.choice([0, *(rng.randrange(self.size) for _ in range(4))])}


@cache
def disk_use_of(
    bench: Bench, template: Path | None, words: tuple[object, ...], target: str
) -> DiskUse:
    """Leaves the command's faultless work in the working folder."""
    bench.begin(template)
    changes = commands.count_changes(words)
    made = [Path(target), *Path(target).rglob("*")]
    sizes = [path.stat().st_size for path in made if path.is_file()]
    # While a run lasts, it also has a checkpoint of several times its model's size, and the next.
    passing = 8 if target == RUNS.name else 0
    size, largest = sum(sizes) + passing * max(sizes), max(sizes) * max(1, passing // 2)
    return DiskUse(target, changes, len(made), size, largest)


def results_in(runs: Path) -> dict[str, object]:
    """Of each finished run, its scores and its model, read with no code of the product's."""
    found = {}
    for file in sorted(runs.glob("*/result.json")):
        model = file.with_name("model.safetensors")
        try:
            scores = scores_of(json.loads(file.read_bytes()))
        except ValueError:
            scores = None
        found[file.parent.name] = (scores, model.exists() and model.read_bytes())
    return found


def scores_of(result: dict[str, object]) -> list[object]:
    return [result.get(name) for name in _SCORES]


def random_weights(folder: Path) -> Path:
    torch.manual_seed(0)
    weights = folder / "weights.safetensors"
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), weights)
    return weights


def noise(root: Path, images: int, domains: int, seed: int = 0) -> Path:
    rng = np.random.default_rng(seed)
    for number in range(images):
        label, domain = divmod(number % (2 * domains), domains)
        path = root / f"domain{domain}" / f"class{label}" / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (20, 20, 3), np.uint8)).save(path)
    return root
