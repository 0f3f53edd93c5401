"""Time and memory of listing and indexing trees of tiny images, to show that both grow linearly.

python -m benchmarks.indexing 60000 600000
"""

import argparse
import io
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from benchmarks.figures import peak_memory
from featcache.datasets.indexer import index_dataset
from featcache.datasets.sources import list_dataset

DOMAINS, CLASSES = 6, 100


def plant(root: Path, images: int) -> None:
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8), "teal").save(buffer, "PNG")
    folders = [
        root / f"domain_{domain}" / f"class_{label:03}"
        for domain in range(DOMAINS)
        for label in range(CLASSES)
    ]
    for folder in folders:
        folder.mkdir(parents=True)
    for number in range(images):
        (folders[number % len(folders)] / f"image_{number:07}.png").write_bytes(buffer.getvalue())


def _measure_here(root: Path) -> dict[str, float]:
    started = time.perf_counter()
    before = resource.getrusage(resource.RUSAGE_SELF)
    listing = list_dataset(str(root), root, quiet=True)
    listed = time.perf_counter()
    index = index_dataset(listing)
    indexed = time.perf_counter()
    after = resource.getrusage(resource.RUSAGE_SELF)
    return {
        "files": len(index),
        "listing_seconds": listed - started,
        "indexing_seconds": indexed - listed,
        "cpu_seconds": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "disk_read_bytes": 512 * (after.ru_inblock - before.ru_inblock),
        "peak_bytes": peak_memory(),
    }


def measure(root: Path) -> dict[str, float]:
    """In a fresh process, so that the peak is this tree's own."""
    from benchmarks.synthetic_cache import evict  # with torch, which that process must not load

    # Or a small tree would be read from the page cache, and a large one from the disk.
    os.sync()
    for path in root.glob("*/*/*"):
        evict(path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure_here, root).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=int, nargs="*", default=[60_000, 600_000])
    print("| files | listing | indexing | CPU time, both | peak memory |\n|---|---|---|---|---|")
    for images in parser.parse_args().images:
        with tempfile.TemporaryDirectory() as folder:
            plant(Path(folder), images)
            figures = measure(Path(folder))
        print(
            f"| {figures['files']:,} | {figures['listing_seconds']:.1f} s "
            f"| {figures['indexing_seconds']:.1f} s | {figures['cpu_seconds']:.1f} s "
            f"| {figures['peak_bytes'] / 1e6:.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
