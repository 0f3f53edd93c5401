"""A site without labels: an estimate of the accuracy, and a sample to label for a true figure."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from featcache.stores.table import Rows
from trainer.models.images import LabelledAnswers
from trainer.models.model import Model
from trainer.models.predict import fit_calibration, write_csv
from trainer.models.settings import UseSettings
from trainer.runs.folder import Record, RunError

_SAMPLE = 50  # images, which tell an accuracy of 85% to within 10 points

NO_ESTIMATE: Record = dict.fromkeys(["estimated_accuracy", "estimate", "sample"])


def estimate(answered: LabelledAnswers, settings: UseSettings) -> tuple[Record, Rows]:
    """With the sample's rows. Blank frames have no class, so they enter neither."""
    index = answered.images.index
    is_blank = answered.images.blanks.are_blank(answered.rows)
    rows = answered.rows[~is_blank]
    logits = answered.answers.logits[torch.from_numpy(~is_blank)]
    accuracy, problem = None, None
    try:
        accuracy = _accuracy(answered.model, logits, settings)
    except RunError as error:
        problem = str(error)
    sample = np.sort(np.random.RandomState(0).permutation(rows)[:_SAMPLE])
    return {
        "estimated_accuracy": accuracy,
        "estimate": {"images": len(rows), "blank": int(is_blank.sum()), "problem": problem},
        "sample": [str(index.root / index.paths[row]) for row in sample],
    }, sample


def _accuracy(model: Model, logits: Tensor, settings: UseSettings) -> float:
    if not len(logits):
        raise RunError("Every image is blank.")
    calibration = model.calibration
    if calibration is None or calibration.trust_threshold is None:
        calibration = fit_calibration(model, settings, "an estimate")
    return calibration.estimated_accuracy(logits)


def write_sample(path: Path, answered: LabelledAnswers, rows: Rows) -> None:
    """The labels are empty, since the model's own answers would sway whoever fills them in."""
    index = answered.images.index
    lines = [
        {
            "path": str(index.root / index.paths[row]),
            "domain": index.domains[index.domain_ids[row]],
            "label": "",
        }
        for row in rows
    ]
    write_csv(path, lines)
