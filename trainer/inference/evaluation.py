"""A trained model's accuracy on labelled images, by domain and by class."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featcache.errors import DatasetError, SettingsError
from featcache.stores.table import Rows
from featcache.text import some
from trainer.data.splits import named_domain
from trainer.engine.validation import macro_f1
from trainer.inference.images import Images, images_for
from trainer.inference.model import TrainedModel, open_model
from trainer.inference.settings import UseSettings
from trainer.runs.folder import Record

log = logging.getLogger(__name__)


def evaluate(
    run: Path, settings: UseSettings, domain: str | None = None, *, all_images: bool = False
) -> Record:
    model = open_model(run, settings)
    images = images_for(model, settings)
    index = images.index
    part, rows = chosen_rows(images, domain, all_images)
    labels = labels_by_name(images, rows, model.classes)
    predictions = model.logits(images.pixels, rows).argmax(dim=1).numpy()
    is_right = predictions == labels

    def tally(names: list[str], ids: NDArray[np.integer]) -> Record:
        return {
            names[one]: {"images": int((ids == one).sum()), "accuracy": is_right[ids == one].mean()}
            for one in np.unique(ids).tolist()
        }

    by_domain = tally(list(index.domains), index.domain_ids[rows])
    _warn_if_not_comparable(model, images, list(by_domain))
    confusion = np.zeros((len(model.classes),) * 2, np.int64)
    np.add.at(confusion, (labels, predictions), 1)
    return {
        "run": str(run),
        "dataset": index.name,
        "part": part,
        "precision": model.runtime.precision,
        "images": len(rows),
        "accuracy": float(is_right.mean()),
        "mean_domain_accuracy": float(np.mean([one["accuracy"] for one in by_domain.values()])),
        "macro_f1": macro_f1(labels, predictions),
        "by_domain": by_domain,
        "by_class": tally(model.classes, labels),
        "classes": model.classes,
        "confusion": confusion.tolist(),
    }


def _warn_if_not_comparable(model: TrainedModel, images: Images, domains: list[str]) -> None:
    record, precision = model.record, model.runtime.precision
    sources = set(record["domains"]) - {record["test_domain"]}
    if images.split is None and (shared := sorted(sources.intersection(domains))):
        log.warning(
            f"These are not the run's images, so its split does not apply. Yet it trained on "
            f"{some(shared)}, which may flatter the figures there."
        )
    if images.split is not None and precision != record["precision"]:
        log.warning(
            f"The run was scored in {record['precision']} and this is {precision}, so close calls "
            "may differ."
        )


def chosen_rows(images: Images, domain: str | None, all_images: bool = False) -> tuple[str, Rows]:
    """Of a run's own dataset, never images that it trained on, unless all are asked for."""
    index, split = images.index, images.split
    rows = np.arange(len(index))
    if domain is not None:
        rows = images.rows_of(named_domain(index, domain, "--domain"))
    if split is None or all_images:
        return "all", rows
    for part, own in (("test", split.test), ("validation", np.concatenate(split.validation))):
        if len(unseen := np.intersect1d(rows, own)):
            return part, unseen
    raise SettingsError(
        f"No image of {domain} is in the run's test or validation part. Use --all-images."
    )


def labels_by_name(images: Images, rows: Rows, classes: list[str]) -> NDArray[np.int64]:
    """The rows' labels as the model numbers them: another dataset may have fewer classes."""
    theirs, own = images.index.classes, images.index.labels[rows]
    labels = np.array([class_number(name, classes) for name in theirs])[own]
    if unknown := [theirs[label] for label in np.unique(own[labels < 0])]:
        raise DatasetError(
            f"The model knows no class {some(unknown)}. Its classes are {some(classes)}. Rename "
            "or remove the others, or label their images with `dccl predict`."
        )
    return labels


def class_number(name: str, classes: list[str]) -> int:
    """Letter case only breaks a tie. A class that the model lacks is -1."""
    if name in classes:
        return classes.index(name)
    return next((at for at, own in enumerate(classes) if own.casefold() == name.casefold()), -1)


def commonest_mistakes(evaluation: Record, count: int) -> list[tuple[str, str, int]]:
    """The true class, the predicted one, and how often."""
    confusion, classes = np.array(evaluation["confusion"]), evaluation["classes"]
    np.fill_diagonal(confusion, 0)
    worst = np.argsort(-confusion, axis=None, kind="stable")[:count]
    cells = zip(*np.unravel_index(worst, confusion.shape), strict=True)
    return [(classes[a], classes[b], int(confusion[a, b])) for a, b in cells if confusion[a, b]]
