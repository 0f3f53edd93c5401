"""Stage two: a run for each held-out domain, from its split to its result."""

import copy
import logging
import platform
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import torch
from torch import nn

from featcache.backbones.backbone import Backbone
from trainer.batches import Batches
from trainer.encoding import Encoder, compiling_pays, needs_checkpointing
from trainer.evaluation import Evaluator
from trainer.experiment import Experiment, prepare
from trainer.learner import Learner
from trainer.loop import Loop, seed_generators
from trainer.methods.base import Sizes
from trainer.preflight import check_cache, check_split, warn_of_heavy_reuse
from trainer.probe import start_from_probe
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.model_file import SavedModel, save_model
from trainer.selection.selectors import BestValidation, Selector, WeightAveraging
from trainer.selection.weights import WeightSum
from trainer.settings import TrainSettings
from trainer.splits import Split, make_split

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
            with _explaining_memory(experiment):
                if not is_checked:
                    check_cache(experiment, split)
                    is_checked = True
                _run(experiment, test_domain, split, folder)
        results.append(folder.read_result() | {"path": str(folder.path)})
    return results


def assemble(experiment: Experiment, split: Split) -> tuple[Learner, Batches]:
    """A fresh learner, and the batches that it learns from."""
    objective, runtime, settings = experiment.objective, experiment.runtime, experiment.settings
    runtime.tune_process()
    backbone = copy.deepcopy(experiment.pretrained).to(runtime.device)
    pixels, anchors = experiment.pixels, experiment.anchor_source
    sizes = Sizes(len(experiment.index.classes), backbone.shapes, (anchors or backbone).shapes)
    seed_generators(objective.recipe.seed, 0, runtime.device)
    method = objective.method(objective.recipe, sizes)
    has_norms = any(isinstance(module, nn.BatchNorm1d) for module in method.modules())
    if has_norms and objective.recipe.batch_size * len(split.train) < 2:
        raise RunError("This method's batch norm needs two images a step. Raise --batch-size.")
    batches = Batches(
        index=experiment.index,
        groups=split.train,
        pixels=pixels,
        anchors=anchors,
        fresh_views=objective.needs.fresh_views,
        recipe=objective.recipe,
        image_size=experiment.image_size,
        device=runtime.device,
        threads=settings.loader_threads,
    )
    encode = _encoder(experiment, backbone, len(split.train))
    return Learner(encode, method, runtime, must_compile=bool(settings.compile)), batches


def _encoder(experiment: Experiment, backbone: Backbone, groups: int) -> Encoder:
    objective, runtime, settings = experiment.objective, experiment.runtime, experiment.settings
    views = objective.needs.fresh_views + objective.needs.anchors
    images_a_step = views * groups * objective.recipe.batch_size
    compiled, checkpointed = settings.compile, settings.grad_checkpointing
    if compiled is None:
        images = images_a_step * objective.recipe.steps * len(experiment.test_domains)
        compiled = compiling_pays(runtime, images, experiment.image_size)
    if checkpointed is None:
        checkpointed = needs_checkpointing(backbone, runtime, images_a_step)
    return Encoder(backbone, runtime, compiled=compiled, checkpointed=checkpointed)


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

    loop = Loop(learner, _selector(learner), batches, validate, f"val_{metric}", folder)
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
    steps = range(1, min(_NORM_BATCHES, batches.recipe.steps) + 1)
    seed_generators(batches.recipe.seed, 0, batches.device)
    embeddings = (
        learner.encode(batch.anchored.images if batch.anchored else batch.fresh[0]).embedding
        for batch in batches.stream(steps)
    )
    torch.optim.swa_utils.update_bn(embeddings, learner.method.classifier)


def _machine(experiment: Experiment) -> Record:
    versions = {name: version(name) for name in ("dccl", "torch", "timm", "numpy", "pillow")}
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
