"""Fine-tuning a large network's last blocks from cached tokens: its speed, and its memory.

    OMP_NUM_THREADS=1 python -m benchmarks.last_blocks

The steps are timed in one process, in interleaved rounds, on synthetic images and random weights.
For memory, a whole run is made on a synthetic cache, and on one of ten times the images.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import workload
from benchmarks.figures import keep, peak_memory
from benchmarks.speed.steps import STEPS_A_ROUND, OurStep, seconds_a_call
from benchmarks.synthetic_cache import DOMAINNET, write_synthetic_cache
from featcache.cache.build.builder import build_cache
from featcache.cache.format.manifest import read_manifest
from featcache.device.allocator import keep_freed_memory
from featcache.device.runtime import Runtime
from featcache.settings import BuildSettings
from trainer import TrainSettings, train
from trainer.engine.attention import slow_when_fused

IMAGES = 56  # two of each class in each domain
MEMORY_IMAGES = 300
READS = 5


def time_steps(cached, live, rounds):
    one_view = dataclasses.replace(cached, algorithm="swad")
    contenders = {
        "cached": OurStep(cached),
        "frozen_live": OurStep(live),
        "whole_live": OurStep(dataclasses.replace(live, tune_last=None, probe_init=None)),
        "one_view": OurStep(one_view),
        "one_view_all_tokens": OurStep(one_view),
    }
    contenders["one_view_all_tokens"].learner.encode.skips_patches = False
    spec, whole = contenders["cached"].spec, contenders["whole_live"].learner
    whole.unfused = slow_when_fused(whole.backbone, spec.runtime)  # so that all have one attention
    device = spec.runtime.device
    count = STEPS_A_ROUND[device.type]
    with spec.runtime.tuned():
        warm_up, *timed = (
            {name: seconds_a_call(step, count, device) for name, step in contenders.items()}
            for _ in range(1 + rounds)
        )
    seconds = {name: statistics.median(one[name] for one in timed) for name in contenders}
    reading = seconds_reading(contenders["cached"].batches)

    def ratio(above, below):
        return statistics.median(one[above] / one[below] for one in timed)

    return {
        "images_a_step": spec.images_a_step,
        "seconds": seconds,
        "frozen_live_over_cached": ratio("frozen_live", "cached"),
        "whole_live_over_cached": ratio("whole_live", "cached"),
        "all_tokens_over_class_token": ratio("one_view_all_tokens", "one_view"),
        "seconds_reading": reading,
        "share_reading": reading / seconds["cached"],
        "warm_up_round": warm_up,
        "rounds": timed,
    }


def seconds_reading(batches):
    """A batch's tokens and anchors, read, checked and widened with no step to hide behind."""
    started = time.perf_counter()
    steps = batches.stream(range(1, READS + 1))
    seconds_a_call(lambda: next(steps), READS, batches.device)
    return (time.perf_counter() - started) / READS


def run(settings):
    keep_freed_memory()
    train(settings)
    return peak_memory()


def measure_memory(cached, folder):
    like, peaks = read_manifest(cached.cache), {}
    for images in (MEMORY_IMAGES, 10 * MEMORY_IMAGES):
        place = folder / str(images)
        settings = dataclasses.replace(
            cached,
            cache=workload.in_new_process(
                write_synthetic_cache, place, "zarr", images, 2, like, workload.CLASSES
            ),
            weights=Path(like.origin.weights_file),
            out=place / "runs",
            test_domain=next(iter(DOMAINNET.counts)),
            domains_per_step=workload.DOMAINS - 1,
            probe_init=None,
            steps=3,
            eval_every=3,
        )
        peaks[images] = workload.in_new_process(run, settings)
    few, many = peaks.values()
    return {"peak_bytes": peaks, "growth": many / few}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--tune-last", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=12, help="from each of three domains")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("speed", "memory"), help="and print it, unkept")
    flags = vars(parser.parse_args())
    rounds, only, batch_size = (flags.pop(name) for name in ("rounds", "only", "batch_size"))
    runtime = Runtime.choose(flags["device"], flags["precision"])
    flags["precision"] = runtime.precision
    figures = {"settings": dict(flags)}
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags["dataset"] = str(workload.write_synthetic_images(folder / "images", IMAGES))
        flags["weights"] = workload.write_random_weights(
            flags["backbone"], folder / "w.safetensors"
        )
        cache = build_cache(BuildSettings(cache_dir=folder / "caches", views=2, **flags)).path
        brief = {"test_domain": "domain0", "batch_size": batch_size, "probe_init": False}
        machine = {"device": flags["device"], "precision": runtime.precision, "resident": False}
        cached = TrainSettings(cache=cache, **brief, **machine)
        if only != "memory":
            figures |= time_steps(cached, TrainSettings(**flags, **brief), rounds)
        if only != "speed":
            figures["memory"] = measure_memory(cached, folder)
        keep("last_blocks", figures, runtime, **({"folder": folder} if only else {}))


if __name__ == "__main__":
    main()
