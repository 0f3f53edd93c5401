"""A label for each image, for `dccl predict` and for Python alike."""

import csv
import io
import logging
import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from featcache.device.runtime import upload
from featcache.durable import write_whole
from featcache.errors import CacheError, DatasetError, one_line
from featcache.text import inert
from trainer.models.blanks import are_blank
from trainer.models.calibration import Calibration
from trainer.models.images import LabelledAnswers, images_for
from trainer.models.loader import load_model
from trainer.models.model import Answers, Model
from trainer.models.photos import Photo, Photos, image_files, streamed
from trainer.models.settings import AnswerSettings, UseSettings
from trainer.runs.folder import Record, RunError

log = logging.getLogger(__name__)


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
        weights: str | os.PathLike[str] | None = None,
    ) -> None:
        self._settings = UseSettings(
            device=device,
            precision=precision,
            algorithm=algorithm,
            weights=Path(weights).expanduser() if weights else None,
        )
        self._model = load_model(Path(path).expanduser(), self._settings)

    @property
    def classes(self) -> list[str]:
        return list(self._model.classes)

    def __call__(
        self, images: Iterable[Photo], *, top: int | None = None, unknown: float | None = None
    ) -> list[Prediction]:
        """A prediction for each path, Pillow image, array or tensor, in their order."""
        is_one_array = getattr(images, "ndim", None) in (2, 3)  # a column of paths has one
        if is_one_array or isinstance(images, str | os.PathLike | Image.Image):
            raise DatasetError("A Predictor takes a list of images. For one, give [image].")
        asked = AnswerSettings(top=top, unknown=unknown)
        self._model, threshold = with_threshold(self._model, self._settings, asked.unknown)
        predictions = []
        for answers, is_blank in self._answers_in_parts(images):
            predictions += predictions_of(self._model, answers, is_blank, threshold, asked.top)
        return predictions

    def _answers_in_parts(
        self, images: Iterable[Photo]
    ) -> Iterator[tuple[Answers, NDArray[np.bool_]]]:
        """With which of the images are blank."""
        is_listed = isinstance(images, Collection) and len(images) > 0
        if is_listed and all(isinstance(image, str | os.PathLike) for image in images):
            # These stay as they are, so threads may read them ahead.
            photos = Photos(list(images), self._model)
            rows, answers = _answers(self._model, photos)
            yield answers, photos.is_blank[rows]
        else:
            for canvases in streamed(images, self._model):
                yield _answers_to_canvases(self._model, canvases), are_blank(canvases)


def predict(
    run: Path, places: Sequence[Path], settings: UseSettings, asked: AnswerSettings
) -> list[Record]:
    files = image_files(places)
    model, threshold = with_threshold(load_model(run, settings), settings, asked.unknown)
    photos = Photos(files, model, settings.skip_unreadable)
    rows, answers = _answers(model, photos)
    predictions = predictions_of(model, answers, photos.is_blank[rows], threshold, asked.top)
    lines = []
    for row, prediction in zip(rows, predictions, strict=True):
        line = {"path": str(files[row]), **asdict(prediction)}
        if not asked.top:
            del line["top"]
        lines.append(line)
    return lines


def with_threshold(model: Model, settings: UseSettings, rate: float | None) -> tuple[Model, float]:
    """The largest logit under which `--unknown RATE` rejects, and the model, calibrated for it."""
    if not rate:
        return model, -math.inf
    if model.calibration:
        return model, model.calibration.threshold(rate)
    calibration = fit_calibration(model, settings, "--unknown")
    return replace(model, calibration=calibration), calibration.threshold(rate)


def fit_calibration(model: Model, settings: UseSettings, purpose: str) -> Calibration:
    """For a model of an earlier release, as its run would fit it now."""
    problem = f"{model.path} was saved without the calibration that {purpose} needs"
    if model.kind == "export":
        raise RunError(f"{problem}. Name its run instead, or export a run that was trained since.")
    log.info(f"{problem}, so it is measured on the run's validation images now.")
    try:
        images = images_for(model, replace(settings, dataset=None, cache=None))
    except (CacheError, DatasetError) as error:
        raise RunError(
            f"{problem}, and the images that it trained on are gone or changed. Put them back, or "
            "train again with another --out."
        ) from error
    assert images.split is not None
    labelled = LabelledAnswers.of(model, images, np.sort(np.concatenate(images.split.validation)))
    logits, largest_logits = labelled.answers
    return Calibration.fitted(logits, torch.from_numpy(labelled.labels), largest_logits)


def _answers(model: Model, photos: Photos) -> tuple[list[int], Answers]:
    """Of the readable ones, which count as one domain."""
    everything = np.arange(len(photos.given))
    answers = model.answers(photos.pixels, everything, np.zeros_like(everything))
    rows = photos.readable()
    if model.predicts_in_context and len(rows) < len(everything):  # stand-ins were in context
        return rows, model.answers(photos.pixels, everything[rows], np.zeros(len(rows), int))
    return rows, Answers(*(column[rows] for column in answers))


def _answers_to_canvases(model: Model, canvases: NDArray[np.uint8]) -> Answers:
    rows, device = np.arange(len(canvases)), model.runtime.device
    return model.answers(lambda batch: upload(canvases[batch], device), rows, np.zeros_like(rows))


def rejection(classes: list[str]) -> str:
    """The answer for an unknown image, which is none of the classes in any letter case."""
    answer, taken = "unknown", {name.casefold() for name in classes}
    while answer in taken:
        answer = f"({answer})"
    return answer


def predictions_of(
    model: Model,
    answers: Answers,
    is_blank: NDArray[np.bool_],
    threshold: float,
    top: int | None = None,
) -> list[Prediction]:
    """A rejected or blank image keeps the figures of its likeliest class."""
    logits, calibration = answers.logits, model.calibration
    ranked = logits.argsort(dim=1, descending=True, stable=True)[:, : top or 1]
    probabilities = logits.softmax(dim=1).gather(1, ranked).tolist()
    confidences: list[list[float | None]] = [[None] * ranked.shape[1]] * len(ranked)
    if calibration:
        confidences = calibration.confidences(logits).gather(1, ranked).tolist()
    predictions, unknown = [], rejection(model.classes)
    for row, largest in enumerate(answers.largest_logits.tolist()):
        labels = [model.classes[label] for label in ranked[row].tolist()]
        guesses = list(map(Guess, labels, probabilities[row], confidences[row]))
        is_unknown = is_blank[row] or largest < threshold
        best = replace(guesses[0], label=unknown) if is_unknown else guesses[0]
        predictions.append(Prediction(**vars(best), top=tuple(guesses) if top else ()))
    return predictions


def write_csv(path: Path, lines: list[Record]) -> None:
    # The mark makes Excel read UTF-8, but would spoil the first column's name for others.
    text = as_csv(lines)
    write_whole(path, text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def as_csv(lines: list[Record]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(lines[0])
    for line in lines:
        escaped = line | {"path": escaped_path(line["path"])}
        writer.writerow(map(inert, cells(escaped, digits=4)))
    return file.getvalue()


def escaped_path(path: str) -> str:
    """With `%0A` and its like for what a table's path cannot hold, so that it finds its file."""
    if one_line(path) == path and "\\" not in path:
        return path
    return "".join(
        letter if letter.isprintable() and letter != "\\" else quote(os.fsencode(letter))
        for letter in path
    )


def cells(line: Record, digits: int) -> list[str]:
    def cell(value: object) -> str:
        if isinstance(value, tuple):
            return "; ".join(f"{guess['label']} {cell(guess['probability'])}" for guess in value)
        return f"{value:.{digits}f}" if isinstance(value, float) else str(value or "")

    return [cell(value) for value in line.values()]
