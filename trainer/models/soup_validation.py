"""The images that choose a soup's members, and the scores on them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from featcache.stores.table import Rows
from trainer.data.labels import without_label
from trainer.models.images import Images, images_for
from trainer.models.model import Answers, Model
from trainer.models.out_of_fold import OutOfFold
from trainer.models.scores import (
    GroupScores,
    Scores,
    scores_of,
    validation_scores,
)
from trainer.models.settings import UseSettings
from trainer.runs.folder import Record, RunError


class Validation(NamedTuple):
    groups: list[GroupScores]
    answers: Answers
    scores: Scores

    def mean(self, metric: str) -> float:
        return float(getattr(self.scores, metric))

    def record(self, *names: str) -> Record:
        """The accuracy, and these further scores."""
        return {f"val_{name}": self.mean(name) for name in ("accuracy", *names)}


def own_images(models: list[Model], settings: UseSettings) -> Images:
    model = models[0]
    images = images_for(model, settings)
    if shared_tokens(models) is None:
        images = replace(images, tokens=None)
    if images.split is None:
        raise RunError("Those are not the images that the runs trained on. Leave --dataset out.")
    validation = _out_of_fold_in_all(models, images) or _not_trained_on(models, images)
    split = replace(images.split, validation=validation)
    return replace(images, index=without_label(images.index, model.unlabelled), split=split)


def shared_tokens(models: list[Model]) -> Record | None:
    """Runs from the same tokens have the same frozen blocks, and so has any mix of them."""
    tokens = models[0].tokens
    return tokens if all(model.tokens == tokens for model in models) else None


def _out_of_fold_in_all(models: list[Model], images: Images) -> list[Rows]:
    """If all are cross-validated probes, the images that each of them was scored on."""
    assert images.split is not None
    rows = np.concatenate([*images.split.labelled, *images.split.validation])
    for model in models:
        out_of_fold = OutOfFold.of(model)
        if out_of_fold is None:
            return []
        rows = rows[out_of_fold.has(images.index)[rows]]
    return [rows] if len(rows) else []


def _not_trained_on(models: list[Model], images: Images) -> list[Rows]:
    """The validation groups, less what a run has learnt and has no out-of-fold answer for."""
    trained_on: set[bytes] = set()
    for model in models:
        recipe = model.record["recipe"]
        if "init" in recipe or recipe.get("split") == "grouped":  # a benchmark keeps its copies
            out_of_fold = OutOfFold.of(model)
            answered = map(bytes, out_of_fold.hashes) if out_of_fold else ()
            trained_on |= set(model.seen.hashes or ()).difference(answered)
    hashes, groups = images.index.files["hash"], []
    for rows in validation_groups(images):
        unseen = [row for row in rows if bytes(hashes[row]) not in trained_on]
        if unseen:
            groups.append(np.array(unseen))
    if not groups:
        raise RunError(
            "These runs have trained on every validation image, so none is left to choose by. "
            "Name runs that held out a domain, or fine-tuned ones."
        )
    return groups


def validation_groups(images: Images) -> list[Rows]:
    assert images.split is not None
    return [np.sort(rows) for rows in images.split.validation]


def validation_answers(model: Model, images: Images) -> Answers:
    if out_of_fold := OutOfFold.of(model):
        return out_of_fold.answers(images.index, np.concatenate(validation_groups(images)))
    by_group = (images.answers(model, rows) for rows in validation_groups(images))
    return Answers(*map(torch.cat, zip(*by_group, strict=True)))


def validation_of(images: Images, answers: Answers) -> Validation:
    groups = validation_groups(images)
    by_group = answers.logits.split([len(rows) for rows in groups])
    scores = [
        scores_of(logits, images.index, rows) for logits, rows in zip(by_group, groups, strict=True)
    ]
    assert images.split is not None
    return Validation(scores, answers, validation_scores(images.split, scores))
