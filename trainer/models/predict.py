"""A label for each image, for `dccl predict` and for Python alike."""

import csv
import io
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from featcache.errors import DatasetError
from trainer.models.model import Answers, TrainedModel, open_model
from trainer.models.photos import Photo, Photos, image_files
from trainer.models.settings import AnswerSettings, UseSettings
from trainer.inference.unknowns import UNKNOWN, with_threshold
from trainer.reports.formats.csv import inert
from trainer.runs.folder import Record


@dataclass(frozen=True)
class Guess:
    label: str
    probability: float  # the softmax of the logits
    confidence: float | None  # the same after the temperature, if the model has one


@dataclass(frozen=True)
class Prediction(Guess):
    top: tuple[Guess, ...] = ()


class Predictor:
    """A run, a soup or an export, loaded once. The keywords are the flags of `dccl predict`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        device: str = "auto",
        precision: str = "auto",
        algorithm: str | None = None,
    ) -> None:
        self._settings = UseSettings(device=device, precision=precision, algorithm=algorithm)
        self._model = open_model(Path(path).expanduser(), self._settings)

    @property
    def classes(self) -> list[str]:
        return list(self._model.classes)

    def __call__(
        self, images: Iterable[Photo], *, top: int | None = None, unknown: float | None = None
    ) -> list[Prediction]:
        """A prediction for each path, Pillow image or array, in their order."""
        is_one_array = getattr(images, "ndim", None) in (2, 3)  # a column of paths has one
        if is_one_array or isinstance(images, str | os.PathLike | Image.Image):
            raise DatasetError("A Predictor takes a list of images. For one, give [image].")
        asked, threshold = AnswerSettings(top=top, unknown=unknown), -math.inf
        if asked.unknown:
            self._model, calibration = with_threshold(self._model, self._settings)
            threshold = calibration.threshold(asked.unknown)
        if not (given := list(images)):
            return []
        answers = _answers(self._model, Photos(given, self._model))[1]
        return predictions_of(self._model, answers, threshold, asked.top)


def predict(
    run: Path, places: Sequence[Path], settings: UseSettings, asked: AnswerSettings
) -> list[Record]:
    files = image_files(places)
    model, threshold = open_model(run, settings), -math.inf
    if asked.unknown:
        model, calibration = with_threshold(model, settings)
        threshold = calibration.threshold(asked.unknown)
    rows, answers = _answers(model, Photos(files, model, settings.skip_unreadable))
    return [
        {"path": str(files[row])}
        | {key: value for key, value in asdict(one).items() if value != ()}
        for row, one in zip(rows, predictions_of(model, answers, threshold, asked.top), strict=True)
    ]


def _answers(model: TrainedModel, photos: Photos) -> tuple[list[int], Answers]:
    """Of the readable ones, which count as one domain."""
    everything = np.arange(len(photos.given))
    answers = model.answers(photos.pixels, everything, np.zeros_like(everything))
    rows = photos.readable()
    if model.predicts_in_context and len(rows) < len(everything):  # blanks were in the context
        return rows, model.answers(photos.pixels, everything[rows], np.zeros(len(rows), int))
    return rows, Answers(*(column[rows] for column in answers))


def predictions_of(
    model: TrainedModel, answers: Answers, threshold: float = -math.inf, top: int | None = None
) -> list[Prediction]:
    """A rejected image keeps the figures of its likeliest class."""
    logits, calibration = answers.logits, model.calibration
    ranked = logits.argsort(dim=1, descending=True, stable=True)[:, : top or 1]
    probabilities = logits.softmax(dim=1).gather(1, ranked).tolist()
    confidences: list[list[float | None]] = [[None] * ranked.shape[1]] * len(ranked)
    if calibration:
        confidences = calibration.confidences(logits).gather(1, ranked).tolist()
    predictions = []
    for row, largest in enumerate(answers.largest_logits.tolist()):
        labels = [model.classes[label] for label in ranked[row].tolist()]
        guesses = list(map(Guess, labels, probabilities[row], confidences[row]))
        best = replace(guesses[0], label=UNKNOWN) if largest < threshold else guesses[0]
        predictions.append(Prediction(**vars(best), top=tuple(guesses) if top else ()))
    return predictions


def as_csv(lines: list[Record]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(lines[0])
    writer.writerows(map(inert, cells(line, digits=4)) for line in lines)
    return file.getvalue()


def cells(line: Record, digits: int) -> list[str]:
    def cell(value: object) -> str:
        if isinstance(value, tuple):
            return "; ".join(f"{one['label']} {cell(one['probability'])}" for one in value)
        return f"{value:.{digits}f}" if isinstance(value, float) else str(value or "")

    return [cell(value) for value in line.values()]
