"""Linear probes on a cache's embeddings: as a run of its own, and as a classifier's start."""

import functools
import time
from dataclasses import replace

import numpy as np
from torch import nn

from featcache.cache.reader import Cache
from featcache.datasets.index import Index
from featcache.stores.table import Rows
from trainer.config.spec import RunSpec
from trainer.data.folds import FOLDS, Folds, folds_of
from trainer.engine.linear import (
    FAIR_SAMPLE,
    Embeddings,
    Examples,
    FittedProbe,
    Regression,
    balanced_probe,
    best_probe,
)
from trainer.engine.outcome import final_scores, seen_in, write_result
from trainer.engine.provenance import record_start
from trainer.models.files import save_probe
from trainer.models.model import Answers, Seen
from trainer.models.out_of_fold import OutOfFold
from trainer.models.scores import scores_of
from trainer.runs.folder import Record

_START_PENALTY = 1e-3
# In validation loss. Blocks learn little behind a probe that is already sure of its images.
_START_SLACK = 0.05


def run_probe(spec: RunSpec) -> None:
    assert spec.cache is not None
    started, folder = time.monotonic(), spec.folder
    examples = Examples(spec.cache.embeddings, spec.index, spec.runtime.device)
    with folder.locked():
        if folder.is_finished:  # by another process, just now
            return
        record_start(spec)
        seen, validation, facts = seen_in(spec), None, Record()
        folds = _folds(spec)
        fitted = balanced_probe(examples, folds) if folds else _best_probe(spec, examples)
        if folds and folds.is_cross_validated:
            assert fitted.out_of_fold is not None
            answers = Answers(fitted.out_of_fold, fitted.out_of_fold.amax(dim=1))
            OutOfFold(spec.index.files["hash"][folds.scored], answers).save(folder)
            validation = [scores_of(answers.logits, spec.index, folds.scored)]
            seen |= Seen.of(spec.index, replace(spec.split, train=[folds.rows]))
            facts["folds"] = FOLDS
        score = functools.partial(examples.score, fitted.classifier)
        final, calibration = final_scores(spec, score, validation)
        manifest, weights = spec.cache.manifest, spec.networks.weights
        save_probe(
            folder,
            fitted.classifier,
            cached=manifest.identity,
            # The cache's weights may have moved.
            weights_file=str(weights.resolve()) if weights else manifest.origin.weights_file,
            classes=list(spec.index.classes),
            calibration=calibration,
            seen=seen,
        )
        facts |= {
            "penalty": fitted.penalty,
            "penalties": _tried(spec, fitted),
            "steps_run": 0,
            "selected_steps": [0, 0],
            "resumed_from": None,
            "seconds_per_step": None,
        }
        write_result(spec, final | facts, started)


def _folds(spec: RunSpec) -> Folds | None:
    if not spec.is_own_data:
        return None
    recipe = spec.objective.recipe
    # Under a label ratio, the validation images' labels would add to those that it allows.
    return folds_of(spec.index, spec.split, recipe.seed, fit_all=recipe.label_ratio == 1)


def _best_probe(spec: RunSpec, examples: Examples, *, bias: bool = True) -> FittedProbe:
    return best_probe(examples, spec.split, lambda scores: getattr(scores, spec.metric), bias=bias)


def _tried(spec: RunSpec, fitted: FittedProbe) -> list[Record]:
    names = ["loss", "accuracy"]
    names += ["balanced_loss", "balanced_accuracy"] if spec.is_own_data else []
    return [
        {"penalty": penalty} | {f"val_{name}": getattr(scores, name) for name in names}
        for penalty, scores in fitted.validation.items()
    ]


def fitted_probe(spec: RunSpec, embeddings: Embeddings, *, bias: bool = True) -> nn.Linear:
    """Fitted to the labelled training images. It reads those and the validation images alone."""
    examples = Examples(embeddings, spec.index, spec.runtime.device)
    if not spec.objective.recipe.is_partial:
        return _best_probe(spec, examples, bias=bias).classifier
    return best_probe(
        examples, spec.split, lambda scores: -scores.loss, bias=bias, slack=_START_SLACK
    ).classifier


def start_classifier(
    classifier: nn.Linear, spec: RunSpec, embeddings: Embeddings | None = None
) -> None:
    """Gives it the weights of a probe on these embeddings, or else on the cache's."""
    recipe = spec.objective.recipe
    if embeddings is None:
        assert spec.cache is not None
        if not (spec.is_own_data or recipe.is_partial):
            start_from_probe(classifier, spec.cache, spec.split.labelled, spec.index)
            return
        embeddings = spec.cache.embeddings
    probe = fitted_probe(spec, embeddings, bias=classifier.bias is not None)
    classifier.load_state_dict(probe.state_dict())


def start_from_probe(
    classifier: nn.Linear, cache: Cache, groups: list[Rows], index: Index | None = None
) -> None:
    """A benchmark's --probe-init, with one fixed penalty."""
    # Groups are shuffled, so their first rows are a fair sample.
    rows = np.concatenate([group[: FAIR_SAMPLE // len(groups)] for group in groups])
    examples = Examples(cache.embeddings, index or cache.index, classifier.weight.device)
    regression = Regression(examples, rows, centred=classifier.bias is not None)
    regression.fit(classifier, _START_PENALTY)
    regression.unstandardise(classifier)
