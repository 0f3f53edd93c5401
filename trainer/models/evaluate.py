"""`dccl evaluate`: a trained model's scores on labelled images, or an estimate on others."""

import logging
from pathlib import Path

import numpy as np
import torch

from featcache.cache.freshness import source_changes
from featcache.durable import write_whole
from featcache.errors import DatasetError, SettingsError
from trainer.data.splits import recorded_tests
from trainer.data.stored_split import stored_hashes
from trainer.models.calibration import calibration_errors
from trainer.models.class_scores import by_class, by_subset, interval
from trainer.models.estimate import NO_ESTIMATE, estimate, write_sample
from trainer.models.images import (
    Images,
    LabelledAnswers,
    among,
    images_to_evaluate,
    is_grouped,
)
from trainer.models.loader import load_model
from trainer.models.loose import names_no_class
from trainer.models.model import Model
from trainer.models.page import render_page
from trainer.models.predict import predictions_of, with_threshold, write_csv
from trainer.models.scores import balanced_accuracy, macro_f1, worst_class
from trainer.models.settings import UseSettings, check_output
from trainer.models.unseen import Mask, Role, Selection, copies_of_training, select
from trainer.models.wording import warnings_of
from trainer.runs.folder import Record

log = logging.getLogger(__name__)

_OVERALL = (
    *("accuracy", "accuracy_interval", "balanced_accuracy", "worst_class", "macro_f1"),
    *("mean_domain_accuracy", "mean_domain_balanced_accuracy", "calibration"),
)


def evaluate(
    run: Path,
    settings: UseSettings,
    domain: str | None = None,
    *,
    all_images: bool = False,
    unknown: float | None = None,
    predictions: Path | None = None,
    page: Path | None = None,
    sample: Path | None = None,
) -> Record:
    _check_outputs(predictions, page, sample)
    model, threshold = with_threshold(load_model(run, settings), settings, unknown)
    images = images_to_evaluate(model, settings)
    sources = (settings.dataset, images.index.source, model.record.get("source"))
    datasets = [Path(str(source)).resolve() for source in sources if source]
    if predictions and predictions.resolve() in datasets:
        raise SettingsError(f"{predictions} is the dataset. Give --predictions another name.")
    selection = select(model, images, domain, all_images)
    is_estimated = not selection.has_labels or names_no_class(images.index, model.classes)
    if sample and not is_estimated:
        raise SettingsError("These images have labels already, so there is no --sample to label.")

    labelled = selection.answered(model, images, settings)
    estimated, sample_rows = estimate(labelled, settings) if is_estimated else (NO_ESTIMATE, None)
    evaluation = {
        "run": str(model.path),
        "dataset": images.index.name,
        "part": selection.part,
        "precision": model.runtime.precision,
        **_scores(labelled, selection),
        "unknown": _unknown_classes(labelled) if selection.has_labels else None,
        "rejected": _rejected(labelled, selection, threshold) | {"rate": unknown}
        if unknown
        else None,
        **_training(model, images, selection),
        **_growth(model, images),
        **estimated,
    }
    warnings = list(warnings_of(evaluation, model, images))
    for warning in warnings:
        log.warning(warning)
    lines = _lines(labelled, selection, threshold) if predictions or page else []
    if predictions:
        write_csv(predictions, lines)
    if sample and sample_rows is not None:
        if not len(sample_rows):
            raise DatasetError("Every image is blank, so there is no --sample to label.")
        write_sample(sample, labelled, sample_rows)
    if page:
        write_whole(page, render_page(labelled, evaluation, lines, warnings, sample_rows).encode())
    return evaluation


def _check_outputs(predictions: Path | None, page: Path | None, sample: Path | None) -> None:
    check_output("--predictions", predictions, ".csv")
    check_output("--out", page, ".html")
    check_output("--sample", sample, ".csv")
    if sample and sample.exists():
        raise SettingsError(f"{sample} exists, and may hold your labels. Give --sample a new name.")
    if sample and predictions and sample.resolve() == predictions.resolve():
        raise SettingsError("--sample and --predictions name one file. Give each its own.")


def _scores(labelled: LabelledAnswers, selection: Selection) -> Record:
    """Of the images whose class the model has, by its likeliest class."""
    model, index, known = labelled.model, labelled.images.index, labelled.is_known
    labels, predictions = labelled.labels[known], labelled.predictions[known]
    rows, is_trained = labelled.rows[known], selection.is_trained[known]
    groups, answered = selection.groups[rows], (labels, predictions, is_trained)
    by_domain = by_subset(list(index.domains), index.domain_ids[rows], *answered)
    by_role = by_subset([role.name.lower() for role in Role], selection.roles[rows], *answered)
    confusion = np.zeros((len(model.classes),) * 2, np.int64)
    np.add.at(confusion, (labels, predictions), 1)

    overall: Record = dict.fromkeys(_OVERALL)
    if len(labels):
        logits, calibration = labelled.answers.logits[torch.from_numpy(known)], model.calibration
        overall |= {
            "accuracy": float((labels == predictions).mean()),
            "accuracy_interval": interval(labels == predictions, groups),
            "balanced_accuracy": balanced_accuracy(labels, predictions),
            "worst_class": worst_class(labels, predictions, model.classes),
            "macro_f1": macro_f1(labels, predictions),
            "calibration": {"temperature": calibration.temperature if calibration else None}
            | calibration_errors(calibration, logits, torch.from_numpy(labels)),
        }
        for score in ("accuracy", "balanced_accuracy"):
            mean = np.mean([domain[score] for domain in by_domain.values()])
            overall[f"mean_domain_{score}"] = float(mean)
    classes = by_class(model.classes, labels, predictions, groups, is_trained)
    return {
        "images": len(labels),
        **overall,
        "by_domain": by_domain,
        "by_class": classes,
        "by_role": by_role if selection.knows_roles else {},
        "classes": model.classes,
        "unscored_classes": [name for name in model.classes if name not in classes],
        "confusion": confusion.tolist(),
    }


def _unknown_classes(labelled: LabelledAnswers) -> Record | None:
    known = labelled.is_known
    if known.all():
        return None
    from sklearn.metrics import roc_auc_score  # which takes a second

    largest = labelled.answers.largest_logits.numpy()
    return {
        "classes": sorted(
            {labelled.true_class(place) for place in np.flatnonzero(~known).tolist()}
        ),
        "images": int((~known).sum()),
        "auroc": float(roc_auc_score(known, largest)) if known.any() else None,
    }


def _rejected(labelled: LabelledAnswers, selection: Selection, threshold: float) -> Record:
    is_rejected = labelled.answers.largest_logits.double().numpy() < threshold
    is_rejected |= _are_blank(labelled)
    if not selection.has_labels:
        return {"known": None, "unknown": None, "unlabelled": is_rejected.mean()}
    kinds = {"known": labelled.is_known, "unknown": ~labelled.is_known}
    return {kind: is_rejected[mask].mean() if mask.any() else None for kind, mask in kinds.items()}


def _training(model: Model, images: Images, selection: Selection) -> Record:
    """What the model's training has to do with these images."""
    related = selection.roles[selection.left_out] == Role.RELATED
    return {
        "left_out": len(related),
        "left_out_related": int(related.sum()),
        "trained_on": int(selection.is_trained.sum()),
        "copies": _copies(images, selection),
        "seen_test_domains": _seen_test_domains(model, images, selection),
    }


def _copies(images: Images, selection: Selection) -> list[str] | None:
    """Files with the very bytes of one that the model trained on, but for the run's own file."""
    index, rows, trained = images.index, selection.rows, selection.seen.hashes
    if trained is None:
        return None
    if images.split:
        rows = rows[copies_of_training(images)[rows]]
    elif images.is_own:
        return []
    else:
        rows = selection.asked[among(index, trained)[selection.asked]]
    return [index.paths[row] for row in rows.tolist()]


def _seen_test_domains(model: Model, images: Images, selection: Selection) -> list[str]:
    """Held-out domains among these images, on which the model's start may have trained."""
    index, record, rows = images.index, model.record, selection.rows
    names = {name for name in recorded_tests(record) if name in model.seen.domains}
    names |= set(record.get("seen_test_domains", ()))
    if names and not recorded_tests(record):  # its test is a part of each domain
        names, rows = set(index.domains), rows[selection.roles[rows] == Role.TEST]
    return sorted(names & {index.domains[number] for number in np.unique(index.domain_ids[rows])})


def _growth(model: Model, images: Images) -> Record:
    """How the run's own dataset has changed since, where its earlier self is what is scored."""
    is_changed = images.is_own and images.index.fingerprint != model.record["images_hash"]
    added: int | None = 0
    if is_changed and is_grouped(model):
        added = int((~among(images.index, stored_hashes(model.path))).sum())
    elif is_changed:
        added = None  # only a grouped split lists all of a run's images
    elif images.cache and not images.index.benchmark:
        changes = source_changes(images.cache)
        is_changed, added = bool(changes), sum(line.startswith("added: ") for line in changes)
    return {"dataset_changed": is_changed, "new_images": added}


def _are_blank(labelled: LabelledAnswers) -> Mask:
    if not labelled.images.has_pixels:
        return np.zeros(len(labelled.rows), bool)
    return labelled.images.blanks.are_blank(labelled.rows)


def _lines(labelled: LabelledAnswers, selection: Selection, threshold: float) -> list[Record]:
    index, is_blank = labelled.images.index, _are_blank(labelled)
    predictions = predictions_of(labelled.model, labelled.answers, is_blank, threshold)
    pairs = zip(labelled.rows.tolist(), predictions, strict=True)
    return [
        {
            "path": str(index.root / index.paths[row]),
            "domain": index.domains[index.domain_ids[row]],
            "label": labelled.true_class(place) if selection.has_labels else "",
            "predicted": prediction.label,
            "probability": prediction.probability,
            "confidence": prediction.confidence,
        }
        for place, (row, prediction) in enumerate(pairs)
    ]
