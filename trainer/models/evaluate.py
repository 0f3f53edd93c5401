"""A trained model's scores on labelled images: by domain, by class and by file."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from featcache.durable import write_whole
from featcache.errors import SettingsError
from featcache.text import counted, some
from trainer.engine.validation import macro_f1
from trainer.models.images import images_for, seen_by
from trainer.inference.judged import Judged, chosen_rows
from trainer.models.model import open_model
from trainer.models.page import render_page
from trainer.models.predict import as_csv, predictions_of
from trainer.models.settings import UseSettings
from trainer.inference.unknowns import with_threshold
from trainer.reports.sheet import percent
from trainer.models.calibration import calibration_errors
from trainer.runs.folder import Record
from trainer.runs.seen import trained_domains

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
    model, threshold = open_model(run, settings), -math.inf
    if unknown:
        model, calibration = with_threshold(model, settings)
        threshold = calibration.threshold(unknown)
    images = images_for(model, settings)
    sources = filter(None, (settings.dataset, images.index.source, model.record.get("source")))
    if predictions and predictions.resolve() in (Path(str(one)).resolve() for one in sources):
        raise SettingsError(f"{predictions} is the dataset. Give --predictions another name.")
    part, rows = chosen_rows(model, images, domain, all_images)
    judged = Judged.of(model, images, rows)
    found = {
        "run": str(run),
        "dataset": images.index.name,
        "part": part,
        "precision": model.runtime.precision,
        **_scores(judged),
        "unknown": _unknown_classes(judged),
        "rejected": _rejected(judged, threshold) | {"rate": unknown} if unknown else None,
        "copies": _copies(judged),
    }
    warnings = list(_what_may_mislead(judged, found))
    for warning in warnings:
        log.warning(warning)
    lines = _lines(judged, threshold) if predictions or page else []
    if predictions:
        # The mark makes Excel read UTF-8, but would spoil the first column's name for others.
        text = as_csv(lines)
        write_whole(predictions, text.encode("utf-8" if text.isascii() else "utf-8-sig"))
    if page:
        commonest = commonest_mistakes(found, _MISTAKES_ON_A_PAGE)
        text = render_page(judged, found, lines, remarks(found), warnings, commonest)
        write_whole(page, text.encode())
    return found


def _check_outputs(predictions: Path | None, page: Path | None) -> None:
    for flag, path, suffix in (("--predictions", predictions, ".csv"), ("--out", page, ".html")):
        if path and (path.suffix.lower() != suffix or path.is_dir()):
            raise SettingsError(f"{flag} must name a {suffix} file, and is {path}.")


def _scores(judged: Judged) -> Record:
    """Of the images whose class the model has, by its likeliest class."""
    model, index, known = judged.model, judged.images.index, judged.is_known
    labels, predictions = judged.labels[known], judged.predictions[known]
    is_right = predictions == labels

    def tally(names: list[str], ids: NDArray[np.integer]) -> Record:
        return {
            names[one]: {"images": int((ids == one).sum()), "accuracy": is_right[ids == one].mean()}
            for one in np.unique(ids).tolist()
        }

    by_domain = tally(list(index.domains), index.domain_ids[judged.rows[known]])
    confusion = np.zeros((len(model.classes),) * 2, np.int64)
    np.add.at(confusion, (labels, predictions), 1)
    scores: Record = dict.fromkeys(["accuracy", "mean_domain_accuracy", "macro_f1", "calibration"])
    if len(labels):
        logits, calibration = judged.answers.logits[torch.from_numpy(known)], model.calibration
        scores = {
            "accuracy": float(is_right.mean()),
            "mean_domain_accuracy": float(np.mean([one["accuracy"] for one in by_domain.values()])),
            "macro_f1": macro_f1(labels, predictions),
            "calibration": {"temperature": calibration and calibration.temperature}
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


def _unknown_classes(judged: Judged) -> Record | None:
    known = judged.is_known
    if known.all():
        return None
    from sklearn.metrics import roc_auc_score  # which takes a second

    largest = judged.answers.largest_logits.numpy()
    return {
        "classes": sorted({judged.truth(place) for place in np.flatnonzero(~known).tolist()}),
        "images": int((~known).sum()),
        "auroc": float(roc_auc_score(known, largest)) if known.any() else None,
    }


def _rejected(judged: Judged, threshold: float) -> Record:
    is_rejected = judged.answers.largest_logits.double().numpy() < threshold
    kinds = {"known": judged.is_known, "unknown": ~judged.is_known}
    return {name: is_rejected[its].mean() if its.any() else None for name, its in kinds.items()}


def _copies(judged: Judged) -> list[str] | None:
    """Files with the very bytes of one that the model trained on, other than that one itself."""
    index, split, rows = judged.images.index, judged.images.split, judged.rows
    if (seen := seen_by(judged.model, judged.images)) is None:
        return None
    if split:
        rows = np.setdiff1d(rows, np.concatenate(split.train))
    own = index.files["hash"]
    return [index.paths[row] for row in rows.tolist() if own[row].tobytes() in seen.hashes]


def _what_may_mislead(judged: Judged, found: Record) -> Iterator[str]:
    record, is_own = judged.model.record, judged.images.split is not None
    sources = trained_domains(judged.model.members[0].seen, record) or frozenset()
    if not is_own and (shared := sorted(sources.intersection(found["by_domain"]))):
        yield (
            f"These are not the run's images, so its split does not apply. Yet it trained on "
            f"{some(shared)}, which may flatter the figures there."
        )
    if is_own and record.get("test_domain") in sources:
        yield f"The model that it went on from trained on {record['test_domain']}."
    if is_own and found["precision"] != record["precision"]:
        yield (
            f"The run was scored in {record['precision']} and this is {found['precision']}, so "
            "close calls may differ."
        )
    if copies := found["copies"]:
        yield (
            f"The model trained on copies of {counted(len(copies), 'image')} here, so the figures "
            f"may be too high: {some(copies)}."
        )
    if unknown := found["unknown"]:
        yield (
            f"The model knows no class {some(unknown['classes'])}, so those images are scored as "
            f"unknowns, and left out of the accuracy. Its classes are {some(found['classes'])}."
        )


def _lines(judged: Judged, threshold: float) -> list[Record]:
    index = judged.images.index
    predictions = predictions_of(judged.model, judged.answers, threshold)
    return [
        {
            "path": str(index.root / index.paths[row]),
            "domain": index.domains[index.domain_ids[row]],
            "label": judged.truth(place),
            "predicted": one.label,
            "probability": one.probability,
            "confidence": one.confidence,
        }
        for place, (row, one) in enumerate(zip(judged.rows.tolist(), predictions, strict=True))
    ]


def remarks(found: Record) -> list[str]:
    """What the terminal and the page both say beside their tables."""
    sentences = []
    if errors := found["calibration"]:
        after = errors["error_after"]
        sentences.append(
            f"Calibration error: {percent(errors['error_before'])}% for the probability"
            + ("." if after is None else f", {percent(after)}% for the confidence.")
        )
    if unknown := found["unknown"]:
        auroc = unknown["auroc"]
        sentences.append(
            f"Unknown classes ({some(unknown['classes'])}): {counted(unknown['images'], 'image')}"
            + ("." if auroc is None else f", told from the others with an AUROC of {auroc:.3f}.")
        )
    if rejected := found["rejected"]:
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
