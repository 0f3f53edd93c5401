"""From a `RunSpec` to a fresh learner, and the batches that it learns from."""

import copy
import logging
from typing import Any

from featcache.anchors.cached import CachedAnchors
from featcache.anchors.interface import AnchorSource
from featcache.anchors.live import LiveAnchors
from featcache.backbones.backbone import Backbone
from featcache.backbones.patches import free_patches
from featcache.cache.pixels import cache_pixels, source_pixels
from featcache.datasets.images import canvas_size
from featcache.device.transfer import ReadOnDevice, TablePlacement
from featcache.text import counted
from featcache.views.renderer import render_table
from trainer.config.networks import tune_only
from trainer.config.partial import set_classifier_rate
from trainer.config.spec import RunSpec
from trainer.data.batches import Batches, seed_generators
from trainer.data.token_batches import LiveTokenBatches, StoredTokenBatches, StoredTokens
from trainer.engine.compiler import Compiler, compiling_pays
from trainer.engine.encoder import Encoder, needs_checkpointing
from trainer.engine.learner import Learner
from trainer.engine.memory import refuse_unless_it_fits
from trainer.engine.teacher import CachedTeacher
from trainer.engine.warm_start import take_heads
from trainer.methods.base import built

log = logging.getLogger(__name__)


class Inputs:
    """Pixels or tokens, and anchors, which the runs of one command share."""

    def __init__(self, spec: RunSpec) -> None:
        machine, side = spec.machine, canvas_size(spec.networks.image_size)
        placement = TablePlacement.choose(
            spec.runtime.device, machine.resident, machine.loader_threads
        )
        self.pixels: ReadOnDevice | None = None
        self.tokens: StoredTokens | None = None
        if spec.cache and spec.networks.reads_tokens:
            self.tokens = StoredTokens(spec.cache, placement)
        else:
            read = cache_pixels(spec.cache) if spec.cache else source_pixels(spec.index, side)
            self.pixels = placement.table("pixels", read, len(spec.index))
        self.anchors: AnchorSource | None = None
        if spec.objective.needs.anchors and spec.cache:
            self.anchors = CachedAnchors(spec.cache, spec.runtime.device, placement)
        elif spec.objective.needs.anchors:
            frozen, recipe = copy.deepcopy(spec.networks.frozen), spec.objective.recipe
            if spec.networks.shares_frozen_blocks and (cut := spec.networks.tuned.cut):
                frozen.start_at(cut)
            self.anchors = LiveAnchors(
                frozen, spec.index, recipe.augment, spec.runtime, recipe.flip
            )


def assemble(spec: RunSpec, inputs: Inputs | None = None, runs: int = 1) -> tuple[Learner, Batches]:
    """`runs` is how many will share what is compiled."""
    objective, runtime, inputs = spec.objective, spec.runtime, inputs or Inputs(spec)
    backbone = copy.deepcopy(spec.networks.tuned)
    seed_generators(objective.recipe.seed, 0, runtime.device)
    method, backbone = built(objective.method, objective.recipe, spec.sizes(backbone), backbone)
    if spec.start:
        take_heads(method, spec)
    set_classifier_rate(method)
    if objective.recipe.train_only:
        tune_only(backbone, objective.recipe.train_only)
    backbone.to(runtime.device)
    compiler = _compiler(spec, runs)
    batches = _batches(spec, inputs, backbone, compiler)
    method.to(runtime.device)
    views, checkpointed = objective.needs.views, spec.machine.grad_checkpointing
    if checkpointed is None:
        checkpointed = needs_checkpointing(backbone, runtime, views * spec.images_a_step)
    refuse_unless_it_fits(spec, backbone, views, checkpointed=checkpointed)
    log.info(
        f"Training on {runtime}{', compiled' if compiler.is_on else ''}: "
        f"{counted(spec.images_a_step, 'image')} a step, in {counted(views, 'view')}."
    )
    encode = Encoder(backbone, runtime, checkpointed=checkpointed, dropout=objective.recipe.dropout)
    return Learner(encode, method, runtime, compiler, spec.teacher), batches


def _batches(spec: RunSpec, inputs: Inputs, backbone: Backbone, compiler: Compiler) -> Batches:
    common: dict[str, Any] = {
        "index": spec.index,
        "groups": spec.split.train,
        "pixels": inputs.pixels,
        "anchors": inputs.anchors,
        "fresh_views": spec.objective.needs.fresh_views,
        "recipe": spec.objective.recipe,
        "image_size": spec.networks.image_size,
        "device": spec.runtime.device,
        "threads": spec.machine.loader_threads,
        "teacher": CachedTeacher(spec) if spec.teacher else None,
        "render_table": compiler(render_table, graphed=False),
    }
    if backbone.cut is None:
        return Batches(**common)
    layers = len(backbone.shapes.taps)
    if inputs.tokens:
        patches = free_patches(spec.networks.tuned)
        return StoredTokenBatches(**common, tokens=inputs.tokens, layers=layers, patches=patches)
    return LiveTokenBatches(
        **common,
        backbone=backbone,
        runtime=spec.runtime,
        layers=None if spec.networks.anchor_backbone else layers,
        shares_pass=spec.networks.shares_frozen_blocks,
    )


def _compiler(spec: RunSpec, runs: int) -> Compiler:
    machine, runtime = spec.machine, spec.runtime
    if machine.cuda_graphs and not runtime.is_cuda:
        log.warning("--cuda-graphs has no effect on a CPU.")
    graphs = machine.cuda_graphs and runtime.is_cuda
    if graphs or machine.compile is not None:
        return Compiler(is_on=machine.compile is not False, is_required=True, cuda_graphs=graphs)
    images = spec.images_a_step * spec.objective.recipe.steps * runs
    return Compiler(is_on=compiling_pays(runtime, images, spec.networks.image_size))
