"""Faults in real caches: is any read silently, and does repairing lose a finished shard?"""

import dataclasses
import multiprocessing
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.faults.bench import noise, random_weights
from benchmarks.faults.damage import DAMAGE
from benchmarks.faults.outcome import Detection, TrialResult, changed, leftovers, stamps
from featcache.cache.build.builder import build_cache
from featcache.cache.format.layout import MANIFEST
from featcache.cache.format.manifest import read_manifest
from featcache.cache.reader import open_cache
from featcache.errors import CacheError
from featcache.settings import BuildSettings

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


Harm = Callable[[Subject, Path, random.Random], list[str]]


def damage(kind: str, subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    name = rng.choice(subject.files)
    DAMAGE[kind](cache / name, rng)
    return [name]


def swap(subject: Subject, cache: Path, rng: random.Random) -> list[str]:
    """Two shards of one size, so that the check of sizes cannot tell."""
    sizes = {name: (cache / name).stat().st_size for name in subject.shards}
    pairs = [(a, b) for a in sizes for b in sizes if a < b and sizes[a] == sizes[b]]
    first, second = rng.choice(pairs)
    shutil.copyfile(subject.intact / first, cache / second)
    shutil.copyfile(subject.intact / second, cache / first)
    return [first, second]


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


FAULTS: dict[str, Harm] = {kind: partial(damage, kind) for kind in DAMAGE} | {
    harm.__name__: harm for harm in (swap, take_from_another_build, kill)
}


def try_fault(subject: Subject, fault: str, seed: int) -> TrialResult:
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(shutil.copytree(subject.intact, Path(folder) / subject.intact.name))
        rng = random.Random(f"{subject.settings.format}/{fault}/{seed}")
        harmed = FAULTS[fault](subject, cache, rng)
        try:
            is_right = _every_value(cache) == subject.values
            verdict = Detection.HARMLESS if is_right else Detection.SILENT
        except CacheError:
            verdict = Detection.TOLD
        if harmed and _passes_checksums(cache):  # `verify` must find even what no read meets
            verdict = Detection.SILENT

        before = stamps(cache / name for name in subject.shards if name not in harmed)
        build_cache(dataclasses.replace(subject.settings, cache_dir=cache.parent))
        lost = changed(before)
        is_intact = _passes_checksums(cache) and _every_value(cache) == subject.values
        is_repaired = is_intact and not leftovers(cache)
        return TrialResult(verdict, len(before) - lost, lost, is_repaired, ", ".join(harmed))


def prepare(folder: Path, store: str) -> Subject:
    settings = BuildSettings(
        dataset=str(noise(folder / "images", IMAGES, domains=3)),
        cache_dir=folder / "intact",
        backbone="test_resnet",
        weights=random_weights(folder),
        image_size=16,
        views=2,
        format=store,
        device="cpu",
        precision="fp32",
    )
    intact = build_cache(settings).path
    other_images = noise(folder / "others", IMAGES, domains=3, seed=1)
    others = {"dataset": str(other_images), "cache_dir": folder / "other"}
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


def _every_value(path: Path) -> list[bytes]:
    """As training reads a large cache: with no pass over the files' checksums beforehand."""
    cache = open_cache(path)
    tables = [cache.table(name).read(range(len(cache))) for name in cache.manifest.tables]
    return [
        cache.index.fingerprint.encode(),
        *(array.tobytes() for array in (cache.views, *tables)),
    ]


def _passes_checksums(path: Path) -> bool:
    try:
        return not any(open_cache(path).wrong_checksums())
    except CacheError:
        return False
