"""Stage two: a run for each held-out domain, from its split to its result."""

import copy
import logging
import platform
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np
import PIL
import timm
import torch
from torch import nn

import featcache
from featcache.cache.freshness import check_anchors
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.config.spec import RunSpec
from trainer.data.batches import Batches
from trainer.engine.assembly import Inputs, assemble
from trainer.engine.learner import Learner
from trainer.engine.loop import Loop
from trainer.engine.norms import refresh_norms
from trainer.engine.probe import start_from_probe
from trainer.engine.selection import selector_for
from trainer.engine.validation import Evaluator
from trainer.runs.folder import Record, RunError
from trainer.runs.model_file import save_model, trained_model

log = logging.getLogger(__name__)

_ANCHORS_RECOMPUTED = 4
# Only torch's own CUDA allocator raises a class of its own; the CPU's and the libraries' do not.
_OUT_OF_MEMORY = re.compile("allocate memory|out of memory|ALLOC_FAILED")


def train(settings: TrainSettings) -> list[Record]:
    """Each run's `result.json`, with its folder as `path`. Resumes or skips what exists."""
    return carry_out(resolve(settings))


def carry_out(specs: list[RunSpec]) -> list[Record]:
    """The runs of one `resolve`, in turn."""
    inputs, runtime = None, specs[0].runtime
    for spec in specs:
        if spec.folder.is_finished:
            log.info(f"Already finished: {spec.folder.path}")
            continue
        generators = torch.random.fork_rng(devices=[runtime.device] if runtime.is_cuda else [])
        with runtime.selected(), generators, _explaining_memory(spec):
            if inputs is None:
                _check_anchors(spec)
                inputs = Inputs(spec)
            _run(spec, *assemble(spec, inputs, len(specs)))
    return [spec.folder.read_result() | {"path": str(spec.folder.path)} for spec in specs]


def _check_anchors(spec: RunSpec) -> None:
    if spec.cache:
        log.info(f"Training from the cache {spec.cache.path}")
    if spec.cache and spec.objective.needs.anchors:
        rows = np.concatenate([group[:_ANCHORS_RECOMPUTED] for group in spec.split.train])
        frozen = copy.deepcopy(spec.networks.frozen).to(spec.runtime.device)
        check_anchors(spec.cache, frozen, spec.runtime, rows[:: len(spec.split.train)])


def _slow_data_remedy(spec: RunSpec) -> str:
    cache, threads = spec.cache, f"raise --loader-threads from {spec.machine.loader_threads}"
    if cache and cache.manifest.has_pixels:
        return (
            f"Copy the cache to a faster disk, use --resident if it fits in memory, or {threads}."
        )
    return (
        "Every step decodes its images. Build the cache with --pixels"
        f"{'' if cache else ' and train with --use-cache'}, or with more cores {threads}."
    )


def _run(spec: RunSpec, learner: Learner, batches: Batches) -> None:
    started = time.monotonic()
    recipe, index, split, folder, metric = (
        spec.objective.recipe,
        spec.index,
        spec.split,
        spec.folder,
        spec.metric,
    )
    method = learner.method
    if recipe.probe_init and spec.cache:
        start_from_probe(cast(nn.Linear, method.classifier), spec.cache, split.train)
    evaluator = Evaluator(
        learner.backbone, method, index, batches.pixels, spec.runtime, batches.threads
    )

    def validate(*, with_oracle: bool = recipe.track_test) -> Record:
        scores = evaluator.mean_over(split.validation)
        line = {f"val_{name}": getattr(scores, name) for name in ("loss", "accuracy", metric)}
        if with_oracle:
            line["oracle_test_accuracy"] = evaluator.score(split.test).accuracy
        return line

    loop = Loop(
        learner,
        selector_for(learner, spec.objective.selection),
        batches,
        validate,
        f"val_{metric}",
        folder,
        _slow_data_remedy(spec),
    )
    heading = spec.heading()
    with folder.locked():
        if folder.is_finished:  # by another process, just now
            return
        folder.write_settings(heading | {"given": spec.given})
        if resumed_from := loop.resume():
            log.info(f"Resuming {folder.path} from step {resumed_from}")
        loop.run(
            f"Holding out {spec.test_domain}" if len(split.test) else "Training on all domains"
        )

        first, last = loop.selector.select()
        refresh_norms(learner, batches)
        test = evaluator.score(split.test) if len(split.test) else None
        ends = [0, *(line["step"] for line in loop.progress.history)]
        outcome = validate(with_oracle=False) | {
            "test_accuracy": test and test.accuracy,
            "test_macro_f1": test and test.macro_f1,
            "test_worst_domain_accuracy": test and test.worst_domain_accuracy,
            "steps_run": loop.progress.step,
            "selected_steps": [ends[first] + 1, ends[last + 1]],
            "resumed_from": resumed_from,
            "seconds_per_step": statistics.median(loop.progress.step_seconds),
            "seconds": time.monotonic() - started,
        }
        sizes = spec.sizes(learner.backbone)
        save_model(folder.model, trained_model(learner.backbone, method, sizes, index))
        folder.write_result(heading | outcome | _machine(spec))
        folder.checkpoint.unlink(missing_ok=True)


def _machine(spec: RunSpec) -> Record:
    modules = {"dccl": featcache, "torch": torch, "timm": timm, "numpy": np, "pillow": PIL}
    versions = {name: str(module.__version__) for name, module in modules.items()}
    return {
        "versions": versions | {"python": platform.python_version()},
        "hardware": spec.runtime.hardware,
    }


@contextmanager
def _explaining_memory(spec: RunSpec) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        raise RunError(
            f"The run ran out of memory on {spec.runtime.hardware}. Use --grad-checkpointing, "
            "--no-resident and fewer --loader-threads, which keep the protocol. If that is not "
            f"enough, lower --batch-size from {spec.objective.recipe.batch_size}, or --image-size, "
            "or take a smaller --backbone or another --device."
        ) from error
