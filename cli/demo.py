"""`dccl demo`: both stages, on a dataset that needs no download."""

import dataclasses
import shlex
from typing import Any

from cli.options import Answer, given, with_json, with_options
from cli.results import show_results
from cli.terminal import say, tell
from featcache.settings import BuildSettings
from trainer.config.settings import TrainSettings

# Small enough for two cores and a minute.
_DATA = {"dataset": "Digits", "backbone": "resnet18", "image_size": 32}
_TRAINING = {"steps": 120, "eval_every": 15, "batch_size": 12, "lr": 1e-4}


@with_options(TrainSettings, only=["data_dir", "cache_dir", "out", "weights", "device"])
@with_json
def demo(**flags: Any) -> Answer:
    """Run both stages on the built-in Digits, with the handwritten ones held out."""
    shared = _DATA | {name: value for name, value in given(flags).items() if name != "out"}
    build = BuildSettings.from_mapping(shared | {"views": 2})
    held_out = {"use_cache": True, "test_domain": "handwritten"}
    training = TrainSettings.from_mapping(_DATA | _TRAINING | held_out | given(flags))
    from featcache.cache.build.builder import build_cache
    from trainer.engine.run import train

    tell("Stage one: a frozen ResNet-18 looks at every image once.", "bold")
    cache = build_cache(build).path
    tell("\nStage two: DCCL learns from rendered digits, anchored to that cache.", "bold")
    results = train(dataclasses.replace(training, cache=cache))
    yield results
    show_results(results)

    cache_path, out = shlex.quote(str(cache)), shlex.quote(str(training.out))
    again = (
        f"--cache {cache_path} --out {out} --test-domain handwritten --steps {training.steps} "
        f"--eval-every {training.eval_every} --batch-size {training.batch_size} --lr {training.lr}"
    )
    say("\nThe model never saw a handwritten digit. Next, try:", "bold")
    say(f"  dccl cache info {cache_path}")
    say(f"  dccl train --algorithm swad {again}")
    say(f"  dccl report {out}")
    say("  dccl cache build --dataset YOUR_FOLDER    # of <domain>/<class>/<image>")
