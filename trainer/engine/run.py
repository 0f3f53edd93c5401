"""Stage two: a run for each held-out domain, from its split to its result."""

import copy
import logging
import platform
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import PIL
import timm
import torch
from torch import nn

import featcache
from featcache.backbones.frozen import Frozen
from featcache.text import counted
from featcache.views.renderer import render_table
from trainer.config.checks import check_cache, check_split, warn_of_heavy_reuse
from trainer.config.settings import TrainSettings
from trainer.config.spec import Experiment, prepare
from trainer.data.batches import Batches
from trainer.data.splits import Split, make_split
from trainer.engine.compiler import Compiler, compiling_pays
from trainer.engine.encoder import Encoder, needs_checkpointing
from trainer.engine.learner import Learner
from trainer.engine.loop import Loop, seed_generators
from trainer.engine.probe import start_from_probe
from trainer.engine.selection import BestValidation, Selector, WeightAveraging
from trainer.engine.validation import Evaluator
from trainer.engine.weight_sum import WeightSum
from trainer.methods.base import Sizes
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.model_file import SavedModel, save_model

log = logging.getLogger(__name__)

_NORM_BATCHES = 50
# Only torch's own CUDA allocator raises a class of its own; the CPU's and the libraries' do not.
_OUT_OF_MEMORY = re.compile("allocate memory|out of memory|ALLOC_FAILED")


def train(settings: TrainSettings) -> list[Record]:
    """Each run's `result.json`, with its folder as `path`. Resumes or skips what exists."""
    experiment = prepare(settings)
    recipe = experiment.objective.recipe
    results = []
    is_checked = False
    for test_domain in experiment.test_domains:
        folder = experiment.folder(test_domain)
        if folder.is_finished:
            log.info(f"Already finished: {folder.path}")
        else:
            split = make_split(
                experiment.index, experiment.protocol, test_domain, recipe.seed, recipe.label_ratio
            )
            check_split(experiment, split)
            with experiment.runtime.selected(), _explaining_memory(experiment):
                if not is_checked:
                    check_cache(experiment, split)
                    is_checked = True
                _run(experiment, test_domain, split, folder)
        results.append(folder.read_result() | {"path": str(folder.path)})
    return results


def assemble(experiment: Experiment, split: Split) -> tuple[Learner, Batches]:
    """A fresh learner, and the batches that it learns from."""
    objective, runtime, settings = experiment.objective, experiment.runtime, experiment.settings
    backbone = copy.deepcopy(experiment.pretrained).to(runtime.device)
    pixels, anchors = experiment.pixels, experiment.anchor_source
    sizes = Sizes(len(experiment.index.classes), backbone.shapes, (anchors or backbone).shapes)
    seed_generators(objective.recipe.seed, 0, runtime.device)
    method = objective.method(objective.recipe, sizes)
    has_norms = any(isinstance(module, nn.BatchNorm1d) for module in method.modules())
    if has_norms and objective.recipe.batch_size * len(split.train) < 2:
        raise RunError("This method's batch norm needs two images a step. Raise --batch-size.")
    images = objective.recipe.batch_size * len(split.train)
    compiler = _compiler(experiment, images)
    batches = Batches(
        index=experiment.index,
        groups=split.train,
        pixels=pixels,
        anchors=anchors,
        fresh_views=objective.needs.fresh_views,
        recipe=objective.recipe,
        image_size=experiment.image_size,
        device=runtime.device,
        threads=experiment.loader_threads,
        render_table=compiler(render_table, graphed=False),
    )
    views = objective.needs.fresh_views + objective.needs.anchors
    checkpointed = settings.grad_checkpointing
    if checkpointed is None:
        checkpointed = needs_checkpointing(backbone, runtime, views * images)
    log.info(
        f"Training on {runtime}{', compiled' * compiler.is_on}: {counted(images, 'image')} a step, "
        f"in {counted(views, 'view')}."
    )
    encode = Encoder(backbone, runtime, checkpointed=checkpointed)
    return Learner(encode, method, runtime, compiler), batches


def _compiler(experiment: Experiment, images_a_step: int) -> Compiler:
    settings, runtime = experiment.settings, experiment.runtime
    if settings.cuda_graphs and not runtime.is_cuda:
        log.warning("--cuda-graphs has no effect on a CPU.")
    cuda_graphs = settings.cuda_graphs and runtime.is_cuda
    if cuda_graphs or settings.compile is not None:
        return Compiler(
            is_on=settings.compile is not False, is_required=True, cuda_graphs=cuda_graphs
        )
    images = images_a_step * experiment.objective.recipe.steps * len(experiment.test_domains)
    return Compiler(is_on=compiling_pays(runtime, images, experiment.image_size))


def _slow_data_remedy(experiment: Experiment) -> str:
    cache, threads = experiment.cache, f"raise --loader-threads from {experiment.loader_threads}"
    if cache and cache.manifest.has_pixels:
        return (
            f"Copy the cache to a faster disk, use --resident if it fits in memory, or {threads}."
        )
    return (
        "Every step decodes its images. Build the cache with --pixels"
        f"{'' if cache else ' and train with --use-cache'}, or with more cores {threads}."
    )


def _run(experiment: Experiment, test_domain: str, split: Split, folder: RunFolder) -> None:
    started = time.monotonic()
    recipe, index = experiment.objective.recipe, experiment.index
    learner, batches = assemble(experiment, split)
    classifier = learner.method.classifier
    if recipe.probe_init and experiment.cache:
        start_from_probe(classifier, experiment.cache, split.train)
    evaluator = Evaluator(
        learner.backbone, classifier, index, experiment.pixels, experiment.runtime, batches.threads
    )
    metric = experiment.metric

    def validate(*, with_oracle: bool = recipe.track_test) -> Record:
        scores = evaluator.mean_over(split.validation)
        line = {f"val_{name}": getattr(scores, name) for name in ("loss", "accuracy", metric)}
        if with_oracle:
            line["oracle_test_accuracy"] = evaluator.score(split.test).accuracy
        return line

    loop = Loop(
        learner,
        _selector(learner),
        batches,
        validate,
        f"val_{metric}",
        folder,
        _slow_data_remedy(experiment),
    )
    heading = experiment.heading(test_domain)
    with folder.locked():
        if folder.is_finished:  # by another process, just now
            return
        folder.write_settings(heading | {"given": experiment.settings.as_mapping()})
        if resumed_from := loop.resume():
            log.info(f"Resuming {folder.path} from step {resumed_from}")
        warn_of_heavy_reuse(experiment, split)
        loop.run(f"Holding out {test_domain}" if len(split.test) else "Training on all domains")

        first, last = loop.selector.select()
        _refresh_norms(learner, batches)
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
        classes = list(index.classes)
        model = SavedModel(learner.backbone, classifier, classes, index.decoding, recipe.algorithm)
        save_model(folder.model, model)
        folder.write_result(heading | outcome | _machine(experiment))
        folder.checkpoint.unlink(missing_ok=True)


def _selector(learner: Learner) -> Selector:
    weights = WeightSum(learner.predicting_parameters())
    if learner.method.selection == "swad":
        return WeightAveraging(weights, learner.method.recipe.tolerance)
    return BestValidation(weights)


@torch.no_grad()
def _refresh_norms(learner: Learner, batches: Batches) -> None:
    """Batch-norm statistics in the classifier are those of other weights than the selected."""
    learner.compiler.is_on = False  # too few passes to compile for
    steps = range(1, min(_NORM_BATCHES, batches.recipe.steps) + 1)
    seed_generators(batches.recipe.seed, 0, batches.device)
    frozen = Frozen(learner.backbone, learner.runtime)
    embeddings = (
        frozen(batch.anchored.images if batch.anchored else batch.fresh[0]).embedding
        for batch in batches.stream(steps)
    )
    torch.optim.swa_utils.update_bn(embeddings, learner.method.classifier)


def _machine(experiment: Experiment) -> Record:
    modules = {"dccl": featcache, "torch": torch, "timm": timm, "numpy": numpy, "pillow": PIL}
    versions = {name: str(module.__version__) for name, module in modules.items()}
    return {
        "versions": versions | {"python": platform.python_version()},
        "hardware": experiment.runtime.hardware,
    }


@contextmanager
def _explaining_memory(experiment: Experiment) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        raise RunError(
            f"The run ran out of memory on {experiment.runtime.hardware}. Use --grad-checkpointing "
            "and --no-resident, which keep the protocol. If that is not enough, lower --batch-size "
            f"from {experiment.objective.recipe.batch_size}, or --image-size, or take a smaller "
            "--backbone or another --device."
        ) from error
