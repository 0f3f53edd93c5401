"""The step of each method that only adds a penalty to the embeddings, against ERM's.

All take the same rendered batch, in one process and in interleaved rounds, without compiling.

    python -m benchmarks.penalties
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

from benchmarks.figures import RESULTS, keep
from benchmarks.speed.steps import STEPS_A_ROUND, WARM_UP_ROUNDS, seconds_a_call
from benchmarks.workload import write_random_weights, write_synthetic_images
from featcache.device.allocator import keep_freed_memory
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.engine.assembly import assemble

PENALTIES = ("irm", "vrex", "groupdro", "mmd", "coral", "rsc", "mtl", "selfreg", "er")
TARGET = 1.1


def time_penalties(flags, rounds):
    steps, batch = {}, None
    for name in ("erm", *PENALTIES):
        spec = resolve(TrainSettings(algorithm=name, compile=False, **flags))[0]
        learner, batches = assemble(spec)
        (batch,) = [batch] if batch else batches.stream([1])
        steps[name] = functools.partial(learner.step, batch)
    device = spec.runtime.device
    timed = [
        {
            name: seconds_a_call(one, STEPS_A_ROUND[device.type], device)
            for name, one in steps.items()
        }
        for _ in range(WARM_UP_ROUNDS + rounds)
    ][WARM_UP_ROUNDS:]
    ratios = {
        name: statistics.median(one[name] / one["erm"] for one in timed) for name in PENALTIES
    }
    return spec.runtime, {
        "precision": spec.runtime.precision,
        "images_a_step": len(batch.labels),
        "rounds": rounds,
        "erm_seconds": statistics.median(one["erm"] for one in timed),
        "over_erm": ratios,
        "past_target": [name for name, ratio in ratios.items() if ratio > TARGET],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=RESULTS)
    flags = vars(parser.parse_args())
    rounds, out = flags.pop("rounds"), flags.pop("out")
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        inputs = {
            "dataset": write_synthetic_images(Path(folder, "images"), 112),
            "weights": write_random_weights(flags["backbone"], Path(folder, "weights.safetensors")),
            "out": Path(folder, "runs"),
        }
        runtime, figures = time_penalties(flags | inputs, rounds)
    keep("penalties", flags | figures, runtime, out)


if __name__ == "__main__":
    main()
