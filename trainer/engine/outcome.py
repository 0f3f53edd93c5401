"""How a run ends, tuned or a probe: its scores, its model and its `result.json`."""

import platform
import statistics
import time
from collections.abc import Callable

import numpy as np
import PIL
import timm
import torch

import featcache
from featcache.stores.table import Rows
from trainer.config.spec import RunSpec
from trainer.data.splits import CHOSEN_DOMAINS
from trainer.engine.validation import Scores, mean_scores
from trainer.runs.folder import Record
from trainer.runs.model_file import SavedModel, SavedProbe, save_model

Score = Callable[[Rows], Scores]


def validation_line(spec: RunSpec, score: Score) -> Record:
    scores = mean_scores([score(rows) for rows in spec.split.validation])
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
    scores = validation_line(spec, score) | _test_line(spec, score) | oracle_line(spec, score)
    scores.pop("oracle_test_accuracy", None)
    save_model(spec.folder.model, model)
    seconds = {"seconds": time.monotonic() - started}
    spec.folder.write_result(spec.heading() | scores | facts | seconds | _machine(spec))


def _test_line(spec: RunSpec, score: Score) -> Record:
    split, line = spec.split, {}
    if spec.protocol == CHOSEN_DOMAINS:
        each = {name: score(larger) for name, (larger, _) in split.held_out.items()}
        test: Scores | None = mean_scores(list(each.values()))
        line["test_by_domain"] = {
            name: {"accuracy": one.accuracy, "macro_f1": one.macro_f1} for name, one in each.items()
        }
    else:
        test = score(split.test) if len(split.test) else None
    names = ("accuracy", "macro_f1", "worst_domain_accuracy")
    return {f"test_{name}": test and getattr(test, name) for name in names} | line


def _machine(spec: RunSpec) -> Record:
    modules = {"dccl": featcache, "torch": torch, "timm": timm, "numpy": np, "pillow": PIL}
    versions = {name: str(module.__version__) for name, module in modules.items()}
    return {
        "versions": versions | {"python": platform.python_version()},
        "hardware": spec.runtime.hardware,
    }
