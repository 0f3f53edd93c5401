"""What a run records: its scores at each validation, and at its end its model and its result."""

import platform
import statistics
import time
from dataclasses import replace

import numpy as np
import PIL
import timm
import torch

import featcache
from trainer.config.spec import RunSpec
from trainer.models.calibration import Calibration
from trainer.models.files import save_model
from trainer.models.model import Model, Network, Seen
from trainer.models.pretrained import Pretrained
from trainer.models.scores import (
    GroupScores,
    Scorer,
    add_details_by_domain,
    calibrate,
    class_record,
    score_held_out,
    validation_record,
)
from trainer.runs.folder import Record
from trainer.runs.newest import now


def validation_line(spec: RunSpec, score: Scorer) -> Record:
    groups = [score(rows) for rows in spec.split.validation]
    return validation_record(spec.split, groups, spec.metric)


def oracle_line(spec: RunSpec, score: Scorer) -> Record:
    """Only --track-test looks at the held-out domains before the end, or at their out splits."""
    if not spec.objective.recipe.track_test:
        return {}
    if not spec.split.held_out:
        return {"oracle_test_accuracy": score(spec.split.test).accuracy}
    by_domain: Record = {}
    for domain, (in_split, out_split) in spec.split.held_out.items():
        by_domain[domain] = {
            "larger": score(in_split).accuracy,
            "smaller": score(out_split).accuracy if len(out_split) else None,
        }
    mean = statistics.fmean(accuracies["larger"] for accuracies in by_domain.values())
    return {"oracle_test_accuracy": mean, "oracle_by_domain": by_domain}


def conclude(spec: RunSpec, network: Network, score: Scorer, facts: Record, started: float) -> None:
    """Scores the selected network, saves it as the run's model, and writes the result."""
    scores, calibration = final_scores(spec, score)
    model = Model(
        path=spec.folder.path,
        kind="run",
        record=scores | facts,
        networks=[replace(network, pretrained=_pretrained_of(spec))],
        classes=list(spec.index.classes),
        decoding=spec.index.decoding,
        calibration=calibration,
        seen=seen_in(spec),
        runtime=spec.runtime,
    )
    save_model(model, spec.folder)
    write_result(spec, model.record, started)


def _pretrained_of(spec: RunSpec) -> Pretrained | None:
    """What the model's file may name. Never a warm start, whose folder may go."""
    if not spec.objective.recipe.is_partial:
        return None
    if spec.start:
        return spec.start.network.pretrained
    return Pretrained.of(spec.networks.tuned, spec.networks.files["weights_file"])


def final_scores(
    spec: RunSpec, score: Scorer, validation: list[GroupScores] | None = None
) -> tuple[Record, Calibration]:
    """A probe brings its `validation`, which may be out of fold."""
    validation = validation or [score(rows) for rows in spec.split.validation]
    tests, test_scores = score_held_out(spec.protocol, spec.split, score)
    scores = validation_record(spec.split, validation, spec.metric) | test_scores
    scores |= class_record(spec.split, spec.index.classes, validation, tests)
    scores |= oracle_line(spec, score)
    scores.pop("oracle_test_accuracy", None)
    calibration, scores["calibration"] = calibrate(validation, tests)
    add_details_by_domain(scores, spec.split, spec.index.classes, calibration, tests)
    return scores, calibration


def seen_in(spec: RunSpec) -> Seen:
    """What the run trains on, with what its start, its weights and its teacher did."""
    seen = Seen.of(spec.index, spec.split)
    return seen | spec.inherited if spec.inherited else seen


def write_result(spec: RunSpec, outcome: Record, started: float) -> None:
    machine = {"seconds": time.monotonic() - started, "finished_at": now()} | environment(spec)
    spec.folder.write_result(spec.record() | outcome | machine)


def environment(spec: RunSpec) -> Record:
    modules = {"dccl": featcache, "torch": torch, "timm": timm, "numpy": np, "pillow": PIL}
    versions = {name: str(module.__version__) for name, module in modules.items()}
    return {
        "versions": versions | {"python": platform.python_version()},
        "hardware": spec.runtime.hardware,
    }
