"""How a run ends, tuned or a probe: its scores, its model and its `result.json`."""

import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import PIL
import timm
import torch
from torch import Tensor

import featcache
from featcache.stores.table import Rows
from trainer.config.spec import RunSpec
from trainer.data.splits import Split
from trainer.engine.validation import Scored, Scores, mean_scores
from trainer.recipe import CHOSEN_DOMAINS
from trainer.models.calibration import Calibration, calibration_errors
from trainer.runs.folder import Record
from trainer.models.files import save_model
from trainer.runs.saved_model import SavedModel, SavedProbe
from trainer.runs.seen import Seen

Score = Callable[[Rows], Scores]


def validation_line(spec: RunSpec, score: Score) -> Record:
    return _validation_line(spec, [score(rows) for rows in spec.split.validation])


def _validation_line(spec: RunSpec, groups: list[Scores]) -> Record:
    scores = mean_scores(groups)
    return {f"val_{name}": getattr(scores, name) for name in ("loss", "accuracy", spec.metric)}


def oracle_line(spec: RunSpec, score: Score) -> Record:
    """Only --track-test looks at the held-out domains before the end, or at their smaller parts."""
    if not spec.objective.recipe.track_test:
        return {}
    if not spec.split.held_out:
        return {"oracle_test_accuracy": score(spec.split.test).accuracy}
    by_domain = {
        name: {"larger": score(larger).accuracy}
        | {"smaller": score(smaller).accuracy if len(smaller) else None}
        for name, (larger, smaller) in spec.split.held_out.items()
    }
    mean = statistics.fmean(parts["larger"] or 0 for parts in by_domain.values())
    return {"oracle_test_accuracy": mean, "oracle_by_domain": by_domain}


def conclude(
    spec: RunSpec, model: SavedModel | SavedProbe, score: Score, facts: Record, started: float
) -> None:
    validation = [score(rows) for rows in spec.split.validation]
    tests, tested = held_out_line(spec.protocol, spec.split, score)
    scores = _validation_line(spec, validation) | tested | oracle_line(spec, score)
    scores.pop("oracle_test_accuracy", None)
    calibration, scores["calibration"] = calibrate(validation, tests)
    seen = Seen.of(spec.index, spec.split)
    if start := spec.start:
        seen |= Seen(start.trained_hashes or frozenset(), start.trained_domains or frozenset())
    save_model(spec.folder.model, replace(model, calibration=calibration, seen=seen))
    seconds = {"seconds": time.monotonic() - started}
    spec.folder.write_result(spec.heading() | scores | facts | seconds | _machine(spec))


def held_out_line(protocol: str, split: Split, score: Score) -> tuple[list[Scores], Record]:
    """The scores of each group of test images, and what a result says of them."""
    line = {}
    if protocol == CHOSEN_DOMAINS:
        tests = [score(larger) for larger, _ in split.held_out.values()]
        line["test_by_domain"] = {
            name: {"accuracy": one.accuracy, "macro_f1": one.macro_f1}
            for name, one in zip(split.held_out, tests, strict=True)
        }
    else:
        tests = [score(split.test)] if len(split.test) else []
    test = mean_scores(tests) if tests else None
    names = ("accuracy", "macro_f1", "worst_domain_accuracy")
    return tests, {f"test_{name}": test and getattr(test, name) for name in names} | line


def calibrate(
    validation: list[Scores], tests: list[Scores], largest_logits: Tensor | None = None
) -> tuple[Calibration, Record]:
    """Fitted to validation alone, with what a result says of it."""
    calibration = Calibration.fitted(*_joined(validation), largest_logits)
    record: Record = {"temperature": calibration.temperature}
    record |= calibration_errors(calibration, *_joined(validation), "val_")
    if not tests:
        return calibration, record | {"test_error_before": None, "test_error_after": None}
    return calibration, record | calibration_errors(calibration, *_joined(tests), "test_")


def _joined(groups: list[Scores]) -> tuple[Tensor, Tensor]:
    scored = cast(list[Scored], groups)  # none of them is a mean
    return torch.cat([one.logits for one in scored]), torch.cat([one.labels for one in scored])


def _machine(spec: RunSpec) -> Record:
    modules = {"dccl": featcache, "torch": torch, "timm": timm, "numpy": np, "pillow": PIL}
    versions = {name: str(module.__version__) for name, module in modules.items()}
    return {
        "versions": versions | {"python": platform.python_version()},
        "hardware": spec.runtime.hardware,
    }
