"""Stage two: a run for each held-out domain, from its split to its result."""

import copy
import logging
import statistics
import time
from dataclasses import replace

import numpy as np
import torch

from featcache.backbones.backbone import Frozen
from featcache.cache.freshness import check_anchors
from featcache.stores.table import Rows
from featcache.text import counted
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings, is_probe
from trainer.config.spec import RunSpec
from trainer.data.batches import Batches, seed_generators
from trainer.engine.assembly import Inputs, assemble
from trainer.engine.embeddings import start_from_a_probe
from trainer.engine.kept_classes import KeptClasses
from trainer.engine.learner import Learner
from trainer.engine.loop import Loop
from trainer.engine.memory import explaining_memory, smaller_step
from trainer.engine.outcome import conclude, oracle_line, validation_line
from trainer.engine.probe import run_probe
from trainer.engine.provenance import record_start
from trainer.engine.selection import selector_for
from trainer.engine.warm_start import fit_warm_classifier
from trainer.models.adaptation import MethodPasses
from trainer.models.model import Network
from trainer.models.scores import GroupScores, scores_of
from trainer.runs.folder import Record
from trainer.runs.run import Run

log = logging.getLogger(__name__)

_ANCHORS_RECOMPUTED = 4
_NORM_BATCHES = 50
_SMALLER_PROBE = "Use another --device, or fewer images with --label-ratio."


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
        with runtime.selected(), generators:
            if is_probe(spec.given):
                with explaining_memory(spec, _SMALLER_PROBE):
                    run_probe(spec)
                continue
            with explaining_memory(spec, smaller_step(spec)):
                if inputs is None:
                    _check_anchors(spec)
                    inputs = Inputs(spec)
                _run(spec, *assemble(spec, inputs, len(specs)))
    return [Run.read(spec.folder).record | {"path": str(spec.folder.path)} for spec in specs]


def _check_anchors(spec: RunSpec) -> None:
    if spec.cache:
        log.info(f"Training from the cache {spec.cache.path}")
    if count := spec.networks.tune_last:
        log.info(f"Tuning the last {counted(count, 'block')}{_origin_of_tokens(spec)}")
    if spec.cache and spec.objective.needs.anchors and not spec.networks.reads_tokens:
        rows = np.concatenate([group[:_ANCHORS_RECOMPUTED] for group in spec.split.train])
        frozen = copy.deepcopy(spec.networks.frozen).to(spec.runtime.device)
        check_anchors(spec.cache, frozen, spec.runtime, rows[:: len(spec.split.train)])


def _origin_of_tokens(spec: RunSpec) -> str:
    if (views := spec.networks.stored_views) == 0:
        share = spec.objective.recipe.drop_patches
        variety = f"less a random {share:.0%} of them" if share else "without augmentation"
        return f", from the stored tokens of the plain images, {variety}."
    if views:
        return f", from the stored tokens of {counted(views, 'view')} of each image."
    if spec.cache and spec.start and spec.cache.identity.tune_last == spec.networks.tune_last:
        return ". The frozen ones run live, since those of --init differ from the cache's."
    return ". The frozen ones run live."


def _slow_data_remedy(spec: RunSpec) -> str:
    cache, threads = spec.cache, f"raise --loader-threads from {spec.machine.loader_threads}"
    if cache and (cache.manifest.has_pixels or spec.networks.reads_tokens):
        return (
            f"Copy the cache to a faster disk, use --resident if it fits in memory, or {threads}."
        )
    return (
        "Every step decodes its images. Build the cache with --pixels"
        f"{'' if cache else ' and train with --use-cache'}, or with more cores {threads}."
    )


def _run(spec: RunSpec, learner: Learner, batches: Batches) -> None:
    started = time.monotonic()
    method, index, folder = learner.method, spec.index, spec.folder
    passes = MethodPasses(
        learner.backbone, method, spec.runtime, batches.threads, batches.plain_input
    )
    facts: Record = {}

    def score(rows: Rows) -> GroupScores:
        rows = np.sort(rows)  # neighbours share a shard
        logits = passes.logits(batches.read_plain, rows, index.domain_ids[rows])
        if passes.adapts:  # which any pass may be the first to show, even the test
            facts["adapts"] = True
        return scores_of(logits, index, rows)

    loop = Loop(
        learner,
        selector_for(learner, spec.objective.selection, is_own_data=spec.is_own_data),
        batches,
        lambda: validation_line(spec, score) | oracle_line(spec, score),
        f"val_{spec.metric}",
        folder,
        _slow_data_remedy(spec),
    )
    with folder.locked():
        if folder.is_finished:  # by another process, just now
            return
        record_start(spec)
        kept = None
        if spec.start:  # on resuming too, since no checkpoint says what the start answered
            fit_warm_classifier(spec, learner, batches)
            kept = KeptClasses.held(spec, learner, batches)
        if resumed_from := loop.resume():
            log.info(f"Resuming {folder.path} from step {resumed_from}")
        elif method.recipe.probe_init:
            start_from_a_probe(spec, learner, batches)
        has_test = len(spec.split.test) > 0
        loop.run(f"Holding out {spec.test_domain}" if has_test else "Training on all domains")

        first, last = loop.selector.select()
        _refresh_norms(learner, batches)
        if kept:
            kept.refit(spec, learner, batches)
        ends = [0, *(line["step"] for line in loop.progress.history)]
        facts |= {
            "steps_run": loop.progress.step,
            "selected_steps": [ends[first] + 1, ends[last + 1]],
            "resumed_from": resumed_from,
            "seconds_per_step": statistics.median(loop.progress.step_seconds),
        }
        sizes = spec.sizes(learner.backbone)
        network = Network.of(learner.backbone, method, sizes, adapts=passes.adapts)
        conclude(spec, network, score, facts, started)
        folder.checkpoint.unlink(missing_ok=True)


@torch.no_grad()
def _refresh_norms(learner: Learner, batches: Batches) -> None:
    """Batch-norm statistics in the classifier are those of other weights than the selected."""
    learner.compiler.is_on = False  # too few passes to compile for
    steps = range(1, min(_NORM_BATCHES, batches.recipe.steps) + 1)
    seed_generators(batches.recipe.seed, 0, batches.device)
    frozen = Frozen(learner.backbone, learner.runtime)
    batches = replace(batches, recipe=replace(batches.recipe, drop_patches=0))  # as in prediction
    embeddings = (
        frozen(batch.anchored.images if batch.anchored else batch.fresh[0]).embedding
        for batch in batches.stream(steps)
    )
    torch.optim.swa_utils.update_bn(embeddings, learner.method.classifier)
