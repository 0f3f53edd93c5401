"""Seeded faults in real caches: is any read silently, and does repairing lose a finished shard?

python -m benchmarks.faults
"""

import argparse
import dataclasses
import multiprocessing
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

from benchmarks.figures import keep
from featcache.cache.build.builder import build_cache
from featcache.cache.format.layout import MANIFEST
from featcache.cache.format.manifest import read_manifest
from featcache.cache.reader import open_cache
from featcache.errors import CacheError
from featcache.settings import BuildSettings
from featcache.stores import STORES

IMAGES = 540  # two whole shards and a short one


@dataclass(frozen=True)
class Subject:
    """An intact cache to harm copies of, and one of other images with files of the same sizes."""

    settings: BuildSettings
    intact: Path
    other: Path
    shards: list[str]
    files: list[str]
    values: list[bytes]
    writing_seconds: float


@dataclass(frozen=True)
class Outcome:
    read: str  # refused; right, where the fault missed every value; or WRONG
    is_noticed_by_checksums: bool
    shards_kept: int
    shards_lost: int
    is_repaired: bool


Harm = Callable[[Subject, Path, random.Random], list[str]]


def flip_a_bit(subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    name = rng.choice(subject.files)
    content = bytearray((cache / name).read_bytes())
    # A file's two ends hold its structure, which a uniform draw would seldom hit.
    reach = rng.choice([len(content), min(len(content), 4096)])
    content[rng.choice([1, -1]) * rng.randrange(reach)] ^= 1 << rng.randrange(8)
    (cache / name).write_bytes(content)
    return [name]


def truncate(subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    name = rng.choice(subject.files)
    content = (cache / name).read_bytes()
    (cache / name).write_bytes(content[: rng.randrange(1, len(content))])
    return [name]


def empty(subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    name = rng.choice(subject.files)
    (cache / name).write_bytes(b"")
    return [name]


def fill_with_zeros(subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    name = rng.choice(subject.files)
    (cache / name).write_bytes(bytes((cache / name).stat().st_size))
    return [name]


def delete(subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    name = rng.choice(subject.files)
    (cache / name).unlink()
    return [name]


def swap(subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    """Two shards of one size, so that the check of sizes cannot tell."""
    sizes = {name: (cache / name).stat().st_size for name in subject.shards}
    pairs = [(a, b) for a in sizes for b in sizes if a < b and sizes[a] == sizes[b]]
    one, other = rng.choice(pairs)
    shutil.copyfile(subject.intact / one, cache / other)
    shutil.copyfile(subject.intact / other, cache / one)
    return [one, other]


def take_from_another_build(subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    name = rng.choice(subject.shards)
    shutil.copyfile(subject.other / name, cache / name)
    return [name]


def kill(subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    """SIGKILL, at a random moment of a build's writing."""
    shutil.rmtree(cache)
    builder = _begin_writing(subject.settings, cache)
    time.sleep(rng.uniform(0, subject.writing_seconds))
    builder.kill()
    builder.join()
    return []


FAULTS: dict[str, Harm] = {
    harm.__name__: harm
    for harm in (
        *(flip_a_bit, truncate, empty, fill_with_zeros),
        *(delete, swap, take_from_another_build, kill),
    )
}


def try_fault(subject: Subject, fault: str, seed: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(shutil.copytree(subject.intact, Path(folder) / subject.intact.name))
        rng = random.Random(f"{subject.settings.format}/{fault}/{seed}")
        harmed = FAULTS[fault](subject, cache, rng)
        try:
            read = "right" if _every_value(cache) == subject.values else "WRONG"
        except CacheError:
            read = "refused"
        is_noticed = not _passes_checksums(cache)

        finished = [name for name in subject.shards if (cache / name).exists()]
        before = {name: _stamp(cache / name) for name in finished if name not in harmed}
        build_cache(dataclasses.replace(subject.settings, cache_dir=cache.parent))
        lost = sum(_stamp(cache / name) != stamp for name, stamp in before.items())
        is_repaired = _passes_checksums(cache) and _every_value(cache) == subject.values
        return Outcome(read, is_noticed, len(before) - lost, lost, is_repaired)


def prepare(folder: Path, store: str) -> Subject:
    torch.manual_seed(0)
    weights = folder / "weights.safetensors"
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), weights)
    settings = BuildSettings(
        dataset=str(_noise(folder / "images", seed=0)),
        cache_dir=folder / "intact",
        backbone="test_resnet",
        weights=weights,
        image_size=16,
        views=2,
        format=store,
        device="cpu",
        precision="fp32",
    )
    intact = build_cache(settings).path
    others = {"dataset": str(_noise(folder / "others", seed=1)), "cache_dir": folder / "other"}
    other = build_cache(dataclasses.replace(settings, **others)).path

    builder = _begin_writing(settings, folder / "timed" / intact.name)
    started = time.monotonic()
    builder.join()
    seconds = time.monotonic() - started

    entries = list(read_manifest(intact).entries())
    shards = [entry.name for entry in entries if entry.shard]
    files = [MANIFEST, *(entry.name for entry in entries)]
    return Subject(settings, intact, other, shards, files, _every_value(intact), seconds)


def _begin_writing(settings: BuildSettings, cache: Path) -> BaseProcess:
    context = multiprocessing.get_context("forkserver")
    settings = dataclasses.replace(settings, cache_dir=cache.parent)
    builder = context.Process(target=build_cache, args=(settings,))
    builder.start()
    while builder.is_alive() and not cache.exists():
        time.sleep(0.002)
    return builder


def _noise(root: Path, seed: int) -> Path:
    rng = np.random.default_rng(seed)
    for number in range(IMAGES):
        path = root / f"domain{number % 3}" / f"class{number % 2}" / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (20, 20, 3), np.uint8)).save(path)
    return root


def _every_value(path: Path) -> list[bytes]:
    """As training reads a large cache: with no pass over the files' checksums beforehand."""
    cache = open_cache(path)
    tables = [cache.table(name).read(range(len(cache))) for name in cache.manifest.tables]
    return [cache.index.fingerprint.encode(), *(one.tobytes() for one in (cache.views, *tables))]


def _passes_checksums(path: Path) -> bool:
    try:
        return not any(open_cache(path).wrong_checksums())
    except CacheError:
        return False


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def tally(outcomes: list[Outcome]) -> dict[str, int]:
    reads = Counter(outcome.read for outcome in outcomes)
    return {
        "faults": len(outcomes),
        "reads_refused": reads["refused"],
        "reads_right": reads["right"],
        "reads_wrong": reads["WRONG"],
        "noticed_by_checksums": sum(outcome.is_noticed_by_checksums for outcome in outcomes),
        "shards_kept": sum(outcome.shards_kept for outcome in outcomes),
        "shards_lost": sum(outcome.shards_lost for outcome in outcomes),
        "repaired": sum(outcome.is_repaired for outcome in outcomes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=13, help="for each fault and format")
    seeds = range(parser.parse_args().seeds)
    multiprocessing.set_forkserver_preload(["featcache.cache.build.builder"])
    outcomes: dict[str, list[Outcome]] = {fault: [] for fault in FAULTS}
    for store in STORES:
        with tempfile.TemporaryDirectory() as folder:
            subject = prepare(Path(folder), store)
            for fault, found in outcomes.items():
                found += [try_fault(subject, fault, seed) for seed in seeds]
    total = tally([outcome for found in outcomes.values() for outcome in found])
    by_fault = {fault: tally(found) for fault, found in outcomes.items()}
    keep("faults", {"formats": list(STORES), "total": total, "by_fault": by_fault})
    if total["reads_wrong"] or total["shards_lost"] or total["repaired"] < total["faults"]:
        raise SystemExit("A fault was read silently, lost a shard or was not repaired.")


if __name__ == "__main__":
    main()
