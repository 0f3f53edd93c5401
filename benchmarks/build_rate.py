"""A whole build against the bare frozen forward pass, and its memory at ten times the images.

python -m benchmarks.build_rate

The bare passes run between the build's own batches, so that both meet the same machine.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.cache_reads import peak_memory
from benchmarks.figures import keep
from featcache.backbones.backbone import load_backbone
from featcache.cache.building import build_cache
from featcache.progress import Advance, shown_by
from featcache.runtime import Runtime
from featcache.settings import BuildSettings

PHOTO_SIZE = 227  # as in PACS
BUILD_BATCHES_A_BARE_ONE = 5


class BarePasses:
    """A progress display that draws nothing, and times a bare batch now and then."""

    def __init__(self, name: str, size: int) -> None:
        self.backbone = load_backbone(name, size)
        self.images = torch.rand(Runtime.choose("cpu").inference_batch(size), 3, size, size)
        self.cpu_seconds = 0.0
        self.views = 0
        self._calls = 0

    @contextmanager
    def __call__(self, description: str, total: int | None, unit: str) -> Iterator[Advance]:
        yield self._advance if unit == "views" else lambda _: None

    @torch.no_grad()
    def _advance(self, _: int) -> None:
        self._calls += 1
        if self._calls % BUILD_BATCHES_A_BARE_ONE == 0:
            started = time.process_time()
            self.backbone(self.images)
            self.cpu_seconds += time.process_time() - started
            self.views += len(self.images)


def plant(root: Path, images: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(images):
        path = root / f"domain{number % 3}" / f"class{number % 2}" / f"{number:05}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
        blotches.resize((PHOTO_SIZE, PHOTO_SIZE), Image.Resampling.BILINEAR).save(path)


def measure(folder: Path, backbone: str, size: int) -> dict[str, float]:
    settings = BuildSettings(
        dataset=str(folder / "images"),
        cache_dir=folder / "caches",
        backbone=backbone,
        image_size=size,
        device="cpu",
        precision="fp32",
    )
    bare = BarePasses(backbone, size)
    started = time.process_time()
    with shown_by(bare):
        manifest = build_cache(settings).manifest
    cpu_seconds = time.process_time() - started - bare.cpu_seconds
    build_rate = manifest.images * (1 + manifest.identity.views) / cpu_seconds
    bare_rate = bare.views / bare.cpu_seconds
    return {
        "images": manifest.images,
        "build_cpu_seconds": round(cpu_seconds, 1),
        "build_views_a_cpu_second": round(build_rate, 1),
        "bare_views_a_cpu_second": round(bare_rate, 1),
        "share_of_bare_rate": round(build_rate / bare_rate, 3),
        "peak_bytes": peak_memory(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=int, nargs="*", default=[512, 5120])
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--image-size", type=int, default=64)
    options = parser.parse_args()
    builds = []
    for images in options.images:
        with tempfile.TemporaryDirectory() as name:
            plant(Path(name) / "images", images)
            # A fresh process, so that the peak is this size's own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                build = process.submit(measure, Path(name), options.backbone, options.image_size)
                builds.append(build.result())
    keep(
        "build_rate",
        {"backbone": options.backbone, "image_size": options.image_size, "builds": builds},
    )


if __name__ == "__main__":
    main()
