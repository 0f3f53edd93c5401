"""A model's answers for labelled images, beside the truth."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from featcache.errors import DatasetError, SettingsError
from featcache.stores.table import Rows
from trainer.data.splits import named_domain
from trainer.models.images import Images
from trainer.models.model import Answers, TrainedModel


@dataclass(frozen=True)
class Judged:
    """Its arrays have a place for each of `rows`."""

    model: TrainedModel
    images: Images
    rows: Rows
    labels: NDArray[np.int64]  # as the model numbers them; -1 for a class that it lacks
    answers: Answers

    @classmethod
    def of(cls, model: TrainedModel, images: Images, rows: Rows) -> Self:
        numbers = np.array([class_number(name, model.classes) for name in images.index.classes])
        labels = numbers[images.index.labels[rows]]
        return cls(model, images, rows, labels, images.answers(model, rows))

    @cached_property
    def predictions(self) -> NDArray[np.int64]:
        return self.answers.logits.argmax(dim=1).numpy()

    @property
    def is_known(self) -> NDArray[np.bool_]:
        return self.labels >= 0

    @property
    def is_mistake(self) -> NDArray[np.bool_]:
        return np.asarray(self.is_known & (self.predictions != self.labels))

    def truth(self, place: int) -> str:
        """In the model's spelling, if it has that class."""
        index, label = self.images.index, int(self.labels[place])
        return (
            self.model.classes[label]
            if label >= 0
            else index.classes[index.labels[self.rows[place]]]
        )

    def surest(self, among: NDArray[np.bool_]) -> Rows:
        """Those places, from the most confident answer down."""
        calibration, places = self.model.calibration, np.flatnonzero(among)
        logits = self.answers.logits[places].double()
        stated = calibration.confidences(logits) if calibration else logits.softmax(dim=1)
        return places[np.argsort(-stated.amax(dim=1).numpy(), kind="stable")]


def chosen_rows(
    model: TrainedModel, images: Images, domain: str | None, all_images: bool = False
) -> tuple[str, Rows]:
    """Of a run's own dataset, never images that it trained on, unless all are asked for."""
    index, split = images.index, images.split
    rows = np.arange(len(index))
    if domain is not None:
        rows = images.rows_of(named_domain(index, domain, "--domain"))
    if (unlabelled := model.unlabelled) and unlabelled in index.classes:
        rows = rows[index.labels[rows] != index.classes.index(unlabelled)]
    if not len(rows):
        raise DatasetError("None of these images has a label. `dccl predict` gives them one.")
    if split is None or all_images:
        return "all", rows
    in_use = np.concatenate([*split.train, *split.validation, split.test])
    if index.parts is None and not np.isin(rows, in_use).any():  # neither a source nor held out
        return "all", rows
    for part, own in (("test", split.test), ("validation", np.concatenate(split.validation))):
        if len(unseen := np.intersect1d(rows, own)):
            return part, unseen
    raise SettingsError(
        f"No image of {domain} is in the run's test or validation part. Use --all-images."
    )


def class_number(name: str, classes: list[str]) -> int:
    """Letter case only breaks a tie. A class that the model lacks is -1."""
    if name in classes:
        return classes.index(name)
    return next((at for at, own in enumerate(classes) if own.casefold() == name.casefold()), -1)
