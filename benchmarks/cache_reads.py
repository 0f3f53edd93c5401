"""Opening and random reads on a synthetic cache of DomainNet's shape. It takes 23 GB, then goes.

python -m benchmarks.cache_reads --folder /a/large/disk
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.figures import keep, peak_memory
from featcache.cache.format.identity import SHARD_ROWS
from featcache.cache.reader import open_cache
from featcache.datasets.catalogue import CATALOGUE
from featcache.stores import STORES

BATCH = 160  # 32 images from each of five source domains
WARM_PASSES = 3


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    started, started_cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - started, time.process_time() - started_cpu


def measure(path: Path, sample: int) -> dict[str, float]:
    def open_whole() -> object:
        opened = open_cache(path)
        return opened.index, opened.views

    figures = {}
    for state in ("cold", "warm"):
        seconds = [round(one, 2) for one in timed(open_whole)]
        figures[f"open_{state}_seconds"], figures[f"open_{state}_cpu_seconds"] = seconds

    cache, rng = open_cache(path), np.random.default_rng(0)
    rows = rng.integers(len(cache.index), size=(sample // BATCH, BATCH))
    views = rng.integers(len(cache.views), size=rows.shape)

    def read_sample() -> None:
        for batch in rng.permutation(len(rows)):
            sketches = cache.sketches(rows[batch], views[batch])
            if (sketches[:, 0, 0] != rows[batch] % SHARD_ROWS).any():
                raise SystemExit("A read gave another row.")

    # The cold pass also learns where each shard's rows lie, as a run's first steps do.
    passes = {"cold": timed(read_sample)}
    passes["warm"] = np.median([timed(read_sample) for _ in range(WARM_PASSES)], axis=0)
    for state, (seconds, cpu_seconds) in passes.items():
        figures[f"{state}_rows_a_second"] = round(rows.size / seconds)
        figures[f"{state}_rows_a_cpu_second"] = round(rows.size / cpu_seconds)
    return figures | {"cache_bytes": cache.manifest.size, "reader_peak_bytes": peak_memory()}


def main() -> None:
    from benchmarks.synthetic_cache import write_synthetic_cache  # the reader needs no torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path())
    parser.add_argument("--images", type=int, default=CATALOGUE["DomainNet"].images)
    parser.add_argument("--sample", type=int, default=80_000, help="rows read in each pass")
    options = parser.parse_args()
    figures = {"values": "synthetic", "images": options.images, "sample_rows": options.sample}
    for store in STORES:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path = write_synthetic_cache(Path(folder), store, options.images)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as reader:
                figures[store] = reader.submit(measure, path, options.sample).result()
    keep("cache_reads", figures)


if __name__ == "__main__":
    main()
