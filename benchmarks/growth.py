"""What it costs to add 1% more images to a cache, against building it from nothing.

    OMP_NUM_THREADS=1 python -m benchmarks.growth --dataset PACS

The new images are drawn from the whole dataset, so nearly every shard gets some: the dearest case.
Times are the CPU time of a build's whole work, from listing the images to its last write.
"""

import argparse
import dataclasses
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.figures import keep
from featcache.cache.build.builder import BuildResult, build_cache
from featcache.datasets.sources import list_dataset
from featcache.settings import BuildSettings


def timed(settings: BuildSettings) -> tuple[BuildResult, float]:
    started = time.process_time()
    return build_cache(settings), time.process_time() - started


def measure(settings: BuildSettings, images: int | None, folder: Path) -> dict[str, object]:
    assert settings.dataset is not None
    listing = list_dataset(settings.dataset, settings.data_dir)
    rows = np.random.default_rng(0).permutation(len(listing))[:images]
    later, first = np.split(rows, [max(1, round(len(rows) / 101))])

    def add(added: np.ndarray) -> None:
        for row in added:
            names = listing.domains[listing.domain_ids[row]], listing.classes[listing.labels[row]]
            place, source = folder.joinpath("images", *names), listing.root / listing.paths[row]
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, place / f"{row}{source.suffix}")

    settings = dataclasses.replace(settings, dataset=str(folder / "images"), cache_dir=folder / "a")
    add(first)
    build_cache(settings)
    add(later)
    grown, growing = timed(settings)
    whole, building = timed(dataclasses.replace(settings, cache_dir=folder / "b"))
    identity = whole.manifest.identity
    return {
        "dataset": listing.name,
        **{name: vars(identity)[name] for name in ("backbone", "image_size", "views", "precision")},
        "pixels": whole.manifest.has_pixels,
        "images": len(rows),
        "images_added": len(later),
        "images_computed": grown.images_computed,
        "growing_cpu_seconds": growing,
        "whole_build_cpu_seconds": building,
        "share": growing / building,
        # A shard's seal is a hash of all its bytes.
        "same_bytes": grown.manifest.shards == whole.manifest.shards,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--images", type=int, help="the size of a sample to take of it")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--views", type=int)
    flags = vars(parser.parse_args())
    images = flags.pop("images")
    with tempfile.TemporaryDirectory() as folder:
        keep("growth", measure(BuildSettings(device="cpu", **flags), images, Path(folder)))


if __name__ == "__main__":
    main()
