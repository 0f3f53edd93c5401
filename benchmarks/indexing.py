"""Time and memory of listing and indexing trees of tiny images, to show that both grow linearly.

python benchmarks/indexing.py 60000 600000
"""

import argparse
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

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


def measure(root: Path) -> str:
    started = time.perf_counter()
    started_cpu = time.process_time()
    listing = list_dataset(str(root), root)
    listed = time.perf_counter()
    index = index_dataset(listing)
    indexed = time.perf_counter()
    cpu = time.process_time() - started_cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6
    return (
        f"| {len(index):,} | {listed - started:.1f} s | {indexed - listed:.1f} s "
        f"| {cpu:.1f} s | {megabytes:.0f} MB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=int, nargs="*", default=[60_000, 600_000])
    print("| files | listing | indexing | CPU time, both | peak memory |\n|---|---|---|---|---|")
    for images in parser.parse_args().images:
        with tempfile.TemporaryDirectory() as folder:
            plant(Path(folder), images)
            # A fresh process, so that the peak is this size's own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(measure, Path(folder)).result(), flush=True)


if __name__ == "__main__":
    main()
