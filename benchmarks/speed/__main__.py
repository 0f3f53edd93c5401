"""Times a cache build, each kind of step and two whole runs. With no flags it downloads nothing.

python -m benchmarks.speed
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

from benchmarks import workload
from benchmarks.figures import RESULTS, keep
from benchmarks.speed.building import time_build
from benchmarks.speed.runs import time_our_run, time_plain_run
from benchmarks.speed.steps import time_steps
from featcache.device.runtime import Runtime
from featcache.settings import BuildSettings
from trainer.config.settings import TrainSettings

# A GPU takes the paper's protocol on as many images as PACS has. A CPU takes what minutes allow.
SIZES = {
    "cuda": {"images": 9991, "batch_size": 32, "steps": 500, "eval_every": 100},
    "cpu": {"images": 512, "batch_size": 8, "steps": 12, "eval_every": 12},
}
PROTOCOL_STEPS = 5000


def parse(words):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, help="sample this folder, not synthetic images")
    parser.add_argument("--backbone", default="resnet50", help="a timm ResNet")
    parser.add_argument("--pretrained", action="store_true", help="its weights, not random ones")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-runs", action="store_true", help="time the build and the steps only")
    parser.add_argument("--out", type=Path, default=RESULTS)
    for size in SIZES["cpu"]:
        parser.add_argument(f"--{size.replace('_', '-')}", type=int)
    options = parser.parse_args(words)
    parser.set_defaults(**SIZES[Runtime.choose(options.device).device.type])
    return parser.parse_args(words)


def measure(options, runtime, folder):
    """Yields each stage's name and figures."""
    if options.dataset:
        images = workload.copy_sample(options.dataset, folder / "images", options.images)
    else:
        images = workload.write_synthetic_images(folder / "images", options.images)
    shared = {
        name: getattr(options, name) for name in ("backbone", "image_size", "device", "precision")
    } | {"dataset": str(images), "cache_dir": folder / "caches"}
    if not options.pretrained:
        shared["weights"] = workload.write_random_weights(
            options.backbone, folder / "w.safetensors"
        )

    cache, build = workload.in_new_process(time_build, BuildSettings(**shared))
    yield "build", build
    settings = TrainSettings(
        **shared,
        **{name: getattr(options, name) for name in ("batch_size", "steps", "eval_every")},
        cache=cache,
        out=folder / "runs",
        test_domain=min(domain.name for domain in images.iterdir()),
        tolerance=workload.NEVER_STOP_EARLY,
        compile=options.compile,
    )
    yield "step", workload.in_new_process(time_steps, settings, options.rounds)
    if options.no_runs:
        return
    if runtime.is_cuda:
        whole = dataclasses.replace(settings, steps=PROTOCOL_STEPS)
        yield "protocol_run", workload.in_new_process(time_our_run, whole)
    ours = workload.in_new_process(time_our_run, settings)
    yield "cached_run", ours
    plain = workload.in_new_process(time_plain_run, settings)
    yield "plain_run", plain | {"over_cached": plain["seconds"] / ours["seconds"]}


def main(words):
    options = parse(words)
    runtime = Runtime.choose(options.device, options.precision)
    given = vars(options) | {
        "dataset": options.dataset.name if options.dataset else "synthetic",
        "precision": runtime.precision,
    }
    del given["out"]
    name = f"speed-{runtime.device.type}-{runtime.precision}" + "-compiled" * options.compile
    figures = {"settings": given}
    with tempfile.TemporaryDirectory() as folder:
        for stage, found in measure(options, runtime, Path(folder)):
            figures[stage] = found
            keep(name, figures, runtime, options.out)  # so that a later failure loses nothing


if __name__ == "__main__":
    main(sys.argv[1:])
