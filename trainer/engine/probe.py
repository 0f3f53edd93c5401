"""Linear probes on a cache's embeddings: as a run of its own, and as a classifier's start."""

import functools
import time

import numpy as np
from torch import nn

from featcache.cache.reader import Cache
from featcache.datasets.index import Index
from featcache.stores.table import Rows
from trainer.config.spec import RunSpec
from trainer.engine.linear import FAIR_SAMPLE, Examples, Regression, best_probe
from trainer.engine.outcome import final_scores, seen_in, write_result
from trainer.engine.provenance import record_start
from trainer.models.files import save_probe

_START_PENALTY = 1e-3


def run_probe(spec: RunSpec) -> None:
    assert spec.cache is not None
    started, folder = time.monotonic(), spec.folder
    examples = Examples(spec.cache.embeddings, spec.index, spec.runtime.device)
    with folder.locked():
        if folder.is_finished:  # by another process, just now
            return
        record_start(spec)
        fitted = best_probe(examples, spec.split, lambda scores: getattr(scores, spec.metric))
        score = functools.partial(examples.score, fitted.classifier)
        final, calibration = final_scores(spec, score)
        manifest, weights = spec.cache.manifest, spec.networks.weights
        save_probe(
            folder,
            fitted.classifier,
            cached=manifest.identity,
            # The cache's weights may have moved.
            weights_file=str(weights.resolve()) if weights else manifest.origin.weights_file,
            classes=list(spec.index.classes),
            calibration=calibration,
            seen=seen_in(spec),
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
        write_result(spec, final | facts, started)


def start_from_probe(
    classifier: nn.Linear, cache: Cache, groups: list[Rows], index: Index | None = None
) -> None:
    # Groups are shuffled, so their first rows are a fair sample.
    rows = np.concatenate([group[: FAIR_SAMPLE // len(groups)] for group in groups])
    examples = Examples(cache.embeddings, index or cache.index, classifier.weight.device)
    regression = Regression(examples, rows, centred=classifier.bias is not None)
    regression.fit(classifier, _START_PENALTY)
    regression.unstandardise(classifier)
