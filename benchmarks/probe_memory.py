"""The peak memory of one probe on a synthetic cache of DomainNet's shape.

    python -m benchmarks.probe_memory

Every iteration takes the same memory, but for 20 vectors of the weights' size that L-BFGS keeps.
So the fit is cut short, and those are added.
"""

import tempfile
from pathlib import Path

from benchmarks.figures import keep, peak_memory
from benchmarks.synthetic_cache import DOMAINNET, RESNET50, write_synthetic_cache
from benchmarks.workload import in_new_process


def probe(cache: Path, out: Path) -> int:
    from featcache.device.allocator import keep_freed_memory
    from trainer import TrainSettings, train
    from trainer.engine import linear

    keep_freed_memory()
    linear.ITERATIONS, linear.PENALTIES = 1, linear.PENALTIES[:1]
    held_out = next(iter(DOMAINNET.counts))
    train(
        TrainSettings(algorithm="probe", cache=cache, out=out, test_domain=held_out, device="cpu")
    )
    return peak_memory()


if __name__ == "__main__":
    images = sum(DOMAINNET.counts.values())
    with tempfile.TemporaryDirectory() as name:
        cache = in_new_process(write_synthetic_cache, Path(name), "zarr", images, 0)
        measured = in_new_process(probe, cache, Path(name) / "runs")
    history = 20 * 4 * (RESNET50.width + 1) * DOMAINNET.classes
    shape = {"images": images, "classes": DOMAINNET.classes, "width": RESNET50.width}
    keep("probe_memory", shape | {"peak_bytes": measured, "with_history": measured + history})
