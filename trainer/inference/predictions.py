"""A label for each image file."""

import csv
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from featcache.datasets.folders import walk
from featcache.datasets.images import UnreadableImageError, read_picture
from featcache.datasets.indexer import warn_of_cut_short
from featcache.device.runtime import upload
from featcache.errors import DatasetError
from featcache.stores.table import Rows
from trainer.inference.model import open_model
from trainer.inference.settings import UseSettings
from trainer.reports.formats.csv import inert
from trainer.runs.folder import Record

log = logging.getLogger(__name__)

COLUMNS = ("path", "label", "probability")


def predict(run: Path, places: Sequence[Path], settings: UseSettings) -> list[Record]:
    """In the order given; a folder stands for the images under it, by name."""
    files = [file for place in places for file in _image_files(place)]
    model = open_model(run, settings)
    side, skipped, cut_short = model.canvas_size, {}, set()

    def canvas(row: int) -> NDArray[np.uint8]:
        try:
            picture = read_picture(files[row], side, "viewer")
        except UnreadableImageError as error:
            if not settings.skip_unreadable:
                raise DatasetError(f"{error} --skip-unreadable leaves such files out.") from error
            skipped[row] = error
            return np.zeros((side, side, 3), np.uint8)
        if picture.cut_short:
            cut_short.add(row)
        return picture.canvas(side)

    def pixels(rows: Rows) -> torch.Tensor:
        return upload(np.stack([canvas(row) for row in rows.tolist()]), model.runtime.device)

    best = [
        one.logits.softmax(dim=1).max(dim=1) for one in model.over(pixels, np.arange(len(files)))
    ]
    probabilities, labels = (torch.cat(column).tolist() for column in zip(*best, strict=True))
    for row in sorted(skipped):
        log.warning(f"{skipped[row]} It is left out.")
    if len(skipped) == len(files):
        raise DatasetError("None of the files can be read as an image.")
    warn_of_cut_short([str(files[row]) for row in sorted(cut_short)])
    return [
        {"path": str(file), "label": model.classes[labels[row]], "probability": probabilities[row]}
        for row, file in enumerate(files)
        if row not in skipped
    ]


def as_csv(predictions: list[Record]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows(
        (inert(one["path"]), inert(one["label"]), f"{one['probability']:.4f}")
        for one in predictions
    )
    return file.getvalue()


def _image_files(place: Path) -> Iterator[Path]:
    if not place.exists():
        raise DatasetError(f"There is no file or folder {place}.")
    if not place.is_dir():
        yield place
        return
    tree = walk(place)
    for warning in tree.warnings():
        log.warning(warning)
    names = sorted(name for folder in tree.images.values() for name in folder)
    if not names:
        raise DatasetError(f"There is no image under {place}.")
    yield from (place / name for name in names)
