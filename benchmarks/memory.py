"""Peak memory of a build and of a run on the CPU, then with ten times the images or the steps.

python -m benchmarks.memory
"""

import tempfile
from pathlib import Path

from benchmarks import workload
from benchmarks.figures import keep, peak_memory
from featcache.cache.build.builder import build_cache
from featcache.device.allocator import keep_freed_memory
from featcache.settings import BuildSettings
from trainer.config.settings import TrainSettings
from trainer.engine.run import train

NETWORK = {"backbone": "resnet18", "image_size": 64, "device": "cpu"}
IMAGES, STEPS, EVAL_EVERY = 512, 50, 5


def build(settings):
    keep_freed_memory()
    return build_cache(settings).path, peak_memory()


def run(settings):
    keep_freed_memory()
    (result,) = train(settings)
    return {"steps": result["steps_run"], "peak_bytes": peak_memory()}


def main():
    figures = {"settings": NETWORK, "builds": [], "runs": []}
    sizes = {IMAGES: (STEPS, 10 * STEPS), 10 * IMAGES: (STEPS,)}
    for images, lengths in sizes.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            settings = BuildSettings(
                dataset=str(workload.write_synthetic_images(folder / "images", images)),
                weights=workload.write_random_weights("resnet18", folder / "w.safetensors"),
                cache_dir=folder / "caches",
                views=2,
                **NETWORK,
            )
            cache, peak = workload.in_new_process(build, settings)
            figures["builds"].append({"images": images, "peak_bytes": peak})
            for steps in lengths:
                training = TrainSettings(
                    cache=cache,
                    out=folder / "runs",
                    device="cpu",
                    test_domain="domain0",
                    batch_size=4,
                    steps=steps,
                    eval_every=EVAL_EVERY,
                    tolerance=workload.NEVER_STOP_EARLY,
                )
                figures["runs"].append({"images": images} | workload.in_new_process(run, training))
    keep("memory", figures)


if __name__ == "__main__":
    main()
