"""A trained model's scores on labelled images: by domain, by class and by file."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from featcache.durable import write_whole
from featcache.errors import SettingsError
from featcache.text import counted, percent, some
from trainer.data.splits import recorded_tests
from trainer.models.calibration import calibration_errors
from trainer.models.images import LabelledAnswers, images_for, rows_to_score, seen_by
from trainer.models.loader import load_model
from trainer.models.page import render_page
from trainer.models.predict import as_csv, predictions_of, with_threshold
from trainer.models.scores import macro_f1
from trainer.models.settings import UseSettings
from trainer.runs.folder import Record

log = logging.getLogger(__name__)

_MISTAKES_ON_A_PAGE = 30


def evaluate(
    run: Path,
    settings: UseSettings,
    domain: str | None = None,
    *,
    all_images: bool = False,
    unknown: float | None = None,
    predictions: Path | None = None,
    page: Path | None = None,
) -> Record:
    _check_outputs(predictions, page)
    model, threshold = with_threshold(load_model(run, settings), settings, unknown)
    images = images_for(model, settings)
    sources = (settings.dataset, images.index.source, model.record.get("source"))
    datasets = [Path(str(source)).resolve() for source in sources if source]
    if predictions and predictions.resolve() in datasets:
        raise SettingsError(f"{predictions} is the dataset. Give --predictions another name.")
    part, rows = rows_to_score(model, images, domain, all_images)
    labelled = LabelledAnswers.of(model, images, rows)
    evaluation = {
        "run": str(run),
        "dataset": images.index.name,
        "part": part,
        "precision": model.runtime.precision,
        **_scores(labelled),
        "unknown": _unknown_classes(labelled),
        "rejected": _rejected(labelled, threshold) | {"rate": unknown} if unknown else None,
        "copies": _copies(labelled),
    }
    warnings = list(_warnings(labelled, evaluation))
    for warning in warnings:
        log.warning(warning)
    lines = _lines(labelled, threshold) if predictions or page else []
    if predictions:
        # The mark makes Excel read UTF-8, but would spoil the first column's name for others.
        text = as_csv(lines)
        write_whole(predictions, text.encode("utf-8" if text.isascii() else "utf-8-sig"))
    if page:
        commonest = commonest_mistakes(evaluation, _MISTAKES_ON_A_PAGE)
        text = render_page(labelled, evaluation, lines, remarks(evaluation), warnings, commonest)
        write_whole(page, text.encode())
    return evaluation


def _check_outputs(predictions: Path | None, page: Path | None) -> None:
    for flag, path, suffix in (("--predictions", predictions, ".csv"), ("--out", page, ".html")):
        if path and (path.suffix.lower() != suffix or path.is_dir()):
            raise SettingsError(f"{flag} must name a {suffix} file, and is {path}.")


def _scores(labelled: LabelledAnswers) -> Record:
    """Of the images whose class the model has, by its likeliest class."""
    model, index, known = labelled.model, labelled.images.index, labelled.is_known
    labels, predictions = labelled.labels[known], labelled.predictions[known]
    is_right = predictions == labels

    def tally(names: list[str], ids: NDArray[np.integer]) -> Record:
        tallies = {}
        for number in np.unique(ids).tolist():
            group = is_right[ids == number]
            tallies[names[number]] = {"images": len(group), "accuracy": group.mean()}
        return tallies

    by_domain = tally(list(index.domains), index.domain_ids[labelled.rows[known]])
    confusion = np.zeros((len(model.classes),) * 2, np.int64)
    np.add.at(confusion, (labels, predictions), 1)
    scores: Record = dict.fromkeys(["accuracy", "mean_domain_accuracy", "macro_f1", "calibration"])
    if len(labels):
        logits, calibration = labelled.answers.logits[torch.from_numpy(known)], model.calibration
        accuracies = [domain["accuracy"] for domain in by_domain.values()]
        scores = {
            "accuracy": float(is_right.mean()),
            "mean_domain_accuracy": float(np.mean(accuracies)),
            "macro_f1": macro_f1(labels, predictions),
            "calibration": {"temperature": calibration.temperature if calibration else None}
            | calibration_errors(calibration, logits, torch.from_numpy(labels)),
        }
    return {
        "images": len(labels),
        **scores,
        "by_domain": by_domain,
        "by_class": tally(model.classes, labels),
        "classes": model.classes,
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


def _rejected(labelled: LabelledAnswers, threshold: float) -> Record:
    is_rejected = labelled.answers.largest_logits.double().numpy() < threshold
    kinds = {"known": labelled.is_known, "unknown": ~labelled.is_known}
    return {kind: is_rejected[mask].mean() if mask.any() else None for kind, mask in kinds.items()}


def _copies(labelled: LabelledAnswers) -> list[str] | None:
    """Files with the very bytes of one that the model trained on, other than that one itself."""
    index, split, rows = labelled.images.index, labelled.images.split, labelled.rows
    trained = seen_by(labelled.model, labelled.images).hashes
    if trained is None:
        return None
    if split:
        rows = np.setdiff1d(rows, np.concatenate(split.train))
    hashes = index.files["hash"]
    return [index.paths[row] for row in rows.tolist() if hashes[row].tobytes() in trained]


def _warnings(labelled: LabelledAnswers, evaluation: Record) -> Iterator[str]:
    record, is_own = labelled.model.record, labelled.images.split is not None
    sources = labelled.model.seen.domains
    shared = sorted(sources.intersection(evaluation["by_domain"]))
    if shared and not is_own:
        yield (
            f"These are not the run's images, so its split does not apply. Yet it trained on "
            f"{some(shared)}, which may flatter the figures there."
        )
    leaked = [name for name in recorded_tests(record) if name in sources]
    if is_own and leaked:
        yield f"The model of its warm start trained on {some(leaked)}."
    if is_own and evaluation["precision"] != record["precision"]:
        yield (
            f"The run was scored in {record['precision']} and this is {evaluation['precision']}, "
            "so close calls may differ."
        )
    copies = evaluation["copies"]
    if copies:
        yield (
            f"The model trained on copies of {counted(len(copies), 'image')} here, so the figures "
            f"may be too high: {some(copies)}."
        )
    unknown = evaluation["unknown"]
    if unknown:
        yield (
            f"The model knows no class {some(unknown['classes'])}, so those images are scored as "
            f"unknowns, and left out of the accuracy. Its classes are "
            f"{some(evaluation['classes'])}."
        )


def _lines(labelled: LabelledAnswers, threshold: float) -> list[Record]:
    index = labelled.images.index
    predictions = predictions_of(labelled.model, labelled.answers, threshold)
    pairs = zip(labelled.rows.tolist(), predictions, strict=True)
    return [
        {
            "path": str(index.root / index.paths[row]),
            "domain": index.domains[index.domain_ids[row]],
            "label": labelled.true_class(place),
            "predicted": prediction.label,
            "probability": prediction.probability,
            "confidence": prediction.confidence,
        }
        for place, (row, prediction) in enumerate(pairs)
    ]


def remarks(evaluation: Record) -> list[str]:
    """What the terminal and the page both say beside their tables."""
    sentences = []
    errors = evaluation["calibration"]
    if errors:
        after = errors["error_after"]
        sentences.append(
            f"Calibration error: {percent(errors['error_before'])}% for the probability"
            + ("." if after is None else f", {percent(after)}% for the confidence.")
        )
    unknown = evaluation["unknown"]
    if unknown:
        auroc = unknown["auroc"]
        sentences.append(
            f"Unknown classes ({some(unknown['classes'])}): {counted(unknown['images'], 'image')}"
            + ("." if auroc is None else f", told from the others with an AUROC of {auroc:.3f}.")
        )
    rejected = evaluation["rejected"]
    if rejected:
        shares = [
            f"{percent(rejected[kind])}% of the images of {kind} classes"
            for kind in ("unknown", "known")
            if rejected[kind] is not None
        ]
        sentences.append(f"--unknown {rejected['rate']:g} rejects {', and '.join(shares)}.")
    return sentences


def commonest_mistakes(evaluation: Record, count: int) -> list[tuple[str, str, int]]:
    """The true class, the predicted one, and how often."""
    confusion, classes = np.array(evaluation["confusion"]), evaluation["classes"]
    np.fill_diagonal(confusion, 0)
    worst = np.argsort(-confusion, axis=None, kind="stable")[:count]
    cells = zip(*np.unravel_index(worst, confusion.shape), strict=True)
    return [(classes[a], classes[b], int(confusion[a, b])) for a, b in cells if confusion[a, b]]
