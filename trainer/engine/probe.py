"""Linear probes on a cache's embeddings: as a run of its own, and as a classifier's start."""

import functools
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from featcache.cache.format.manifest import Manifest
from featcache.cache.reader import Cache
from featcache.datasets.index import Index
from featcache.stores.table import Rows
from trainer.config.spec import RunSpec
from trainer.engine.linear import FAIR_SAMPLE, Examples, Regression, best_probe
from trainer.engine.outcome import conclude
from trainer.runs.saved_model import SavedProbe

_START_PENALTY = 1e-3


def run_probe(spec: RunSpec) -> None:
    assert spec.cache is not None
    started, folder = time.monotonic(), spec.folder
    examples = Examples(spec.cache.embeddings, spec.index, spec.runtime.device)
    with folder.locked():
        if folder.is_finished:  # by another process, just now
            return
        folder.write_settings(spec.heading() | {"given": spec.given})
        fitted = best_probe(examples, spec.split, lambda scores: getattr(scores, spec.metric))
        model = SavedProbe(
            _with_weights(spec.cache.manifest, spec.networks.weights),
            fitted.classifier,
            list(spec.index.classes),
        )
        tried = [
            {"penalty": penalty, "val_loss": scores.loss, "val_accuracy": scores.accuracy}
            for penalty, scores in fitted.validation.items()
        ]
        facts = {
            "penalty": fitted.penalty,
            "penalties": tried,
            "steps_run": 0,
            "selected_steps": [0, 0],
            "resumed_from": None,
            "seconds_per_step": None,
        }
        conclude(spec, model, functools.partial(examples.score, fitted.classifier), facts, started)


def _with_weights(manifest: Manifest, file: Path | None) -> Manifest:
    """The cache's weights may have moved."""
    origin = replace(manifest.origin, weights_file=str(file.resolve())) if file else manifest.origin
    return replace(manifest, origin=origin)


def start_from_probe(
    classifier: nn.Linear, cache: Cache, groups: list[Rows], index: Index | None = None
) -> None:
    # Groups are shuffled, so their first rows are a fair sample.
    rows = np.concatenate([group[: FAIR_SAMPLE // len(groups)] for group in groups])
    examples = Examples(cache.embeddings, index or cache.index, classifier.weight.device)
    regression = Regression(examples, rows, centred=classifier.bias is not None)
    regression.fit(classifier, _START_PENALTY)
    regression.unstandardise(classifier)
