"""Several runs as one model: their mean weights (Wortsman et al. 2022), or their mean prediction.

Members are chosen greedily, on source validation alone.
"""

import copy
import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from featcache.errors import SettingsError
from trainer.data.splits import OFFICIAL
from trainer.engine.validation import Scores, mean_scores, scores_of
from trainer.inference.images import Images, images_for
from trainer.inference.model import TrainedModel, open_model, pooled
from trainer.inference.settings import UseSettings
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.model_file import SavedModel, save_model

log = logging.getLogger(__name__)

# Else one run would have trained on what another validates or tests on, or read other pixels.
_SAME_FOR_ANY = {
    "images_hash": "images",
    "decoding": "decoding",
    "protocol": "protocol",
    "test_domain": "held-out domain",
    "seed": "seed, which draws the split",
    "image_size": "image size",
}
_SAME_TO_AVERAGE = {"backbone": "backbone", "weights_hash": "pre-trained weights"}
_INHERITED = (*_SAME_FOR_ANY, "dataset", "domains", "metric", "cache")


def make_soup(runs: Sequence[Path], out: Path, settings: UseSettings, *, ensemble: bool) -> Record:
    if len({run.resolve() for run in runs}) < max(2, len(runs)):
        raise SettingsError("A soup takes two or more runs, each named once.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise SettingsError(f"{out} already holds something. Name another folder with --out.")
    models = [open_model(run, settings) for run in runs]
    _refuse_strangers(models, ensemble)
    given = RunFolder(runs[0]).read_settings()["given"]
    # One precision chooses, tests and is recorded, or the soup would not give its own scores.
    models = [dataclasses.replace(model, runtime=models[0].runtime) for model in models]
    images = images_for(models[0], settings)
    if images.split is None:
        raise RunError("Those are not the images that the runs trained on. Leave --dataset out.")
    split, metric, folder = images.split, models[0].record["metric"], RunFolder(out)

    validate = _validator(models, images, ensemble)
    alone = [getattr(validate([number]), metric) for number in range(len(models))]
    first, *others = sorted(range(len(models)), key=lambda number: -alone[number])
    chosen, best = [first], validate([first])
    for number in others:
        if getattr(scores := validate([*chosen, number]), metric) >= getattr(best, metric):
            chosen, best = [*chosen, number], scores

    if len(chosen) == 1:
        log.warning(
            f"Every other run lowered the validation score, so this is {runs[first]} alone."
        )

    soup = _combined([models[number] for number in chosen], ensemble)
    rows = np.sort(split.test)
    test = scores_of(soup.logits(images.pixels, rows), images.index, rows) if len(rows) else None
    for member, file in zip(soup.members, folder.soup_models(len(soup.members)), strict=True):
        save_model(file, member)
    record = {key: models[0].record[key] for key in _INHERITED} | {
        "given": given,
        "source": str(images.index.source),
        "precision": soup.runtime.precision,
        "algorithm": "ensemble" if ensemble else "soup",
        "networks": len(soup.members),
        "runs": [
            {"path": str(run), f"val_{metric}": alone[number], "chosen": number in chosen}
            for number, run in enumerate(runs)
        ],
        "val_accuracy": best.accuracy,
        f"val_{metric}": getattr(best, metric),
        "test_accuracy": test and test.accuracy,
        "test_macro_f1": test and test.macro_f1,
    }
    folder.write_soup(record)
    return record | {"path": str(out)}


def _refuse_strangers(models: list[TrainedModel], ensemble: bool) -> None:
    first = models[0]
    for model in models:
        if not RunFolder(model.path).is_finished:
            raise RunError(f"{model.path} is a soup itself. Name the runs that it was made of.")
        for key, meaning in (_SAME_FOR_ANY | ({} if ensemble else _SAME_TO_AVERAGE)).items():
            is_free = key == "seed" and first.record["protocol"] == OFFICIAL  # one split for all
            if model.record[key] != first.record[key] and not is_free:
                hint = " --ensemble can combine them." if key in _SAME_TO_AVERAGE else ""
                raise RunError(
                    f"{first.path} and {model.path} do not belong together: they differ in their "
                    f"{meaning}.{hint}"
                )
        if not ensemble and model.members[0].method:
            raise RunError(f"{model.path} predicts in its own way. Use --ensemble.")
        if not (ensemble or isinstance(model.members[0].classifier, nn.Linear)):
            raise RunError(
                f"The classifier of {model.path} has batch statistics, which averaged weights "
                "would not fit. Use --ensemble."
            )
        heads = (one.members[0].classifier.state_dict() for one in (first, model))
        if not ensemble and len(set(map(len, heads))) > 1:
            raise RunError(
                f"Of the classifiers of {first.path} and {model.path}, only one has a bias. "
                "Use --ensemble."
            )


def _validator(
    models: list[TrainedModel], images: Images, ensemble: bool
) -> Callable[[list[int]], Scores]:
    """Scores a choice of the models. An ensemble runs each network over the images only once."""
    assert images.split is not None
    groups = [np.sort(rows) for rows in images.split.validation]

    def logits_of(model: TrainedModel) -> list[Tensor]:
        return [model.logits(images.pixels, rows) for rows in groups]

    known = [logits_of(model) for model in models]

    def validate(chosen: list[int]) -> Scores:
        if ensemble or len(chosen) == 1:
            by_group = zip(*(known[number] for number in chosen), strict=True)
            logits = [pooled(list(members)) for members in by_group]
        else:
            logits = logits_of(_combined([models[number] for number in chosen], ensemble=False))
        pairs = zip(logits, groups, strict=True)
        return mean_scores([scores_of(one, images.index, rows) for one, rows in pairs])

    return validate


def _combined(models: list[TrainedModel], ensemble: bool) -> TrainedModel:
    members = [model.members[0] for model in models]
    return dataclasses.replace(models[0], members=members if ensemble else [_averaged(members)])


@torch.no_grad()
def _averaged(members: list[SavedModel]) -> SavedModel:
    mean = dataclasses.replace(copy.deepcopy(members[0]), algorithm="soup")
    for own, *theirs in zip(*(one.modules().parameters() for one in [mean, *members]), strict=True):
        own.copy_(torch.stack(theirs).mean(dim=0))
    return mean
