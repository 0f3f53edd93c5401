"""Several runs as one model: their mean weights (Wortsman et al. 2022), or their mean prediction.

Members are chosen greedily, on source validation alone.
"""

import copy
import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from featcache.durable import is_vacant, placed_whole
from featcache.errors import SettingsError
from featcache.stores.table import Rows
from trainer.data.labels import without_label
from trainer.data.splits import OFFICIAL
from trainer.engine.outcome import calibrate, held_out_line
from trainer.engine.validation import Scores, mean_scores, scores_of
from trainer.models.images import Images, images_for, seen_by
from trainer.models.model import Answers, TrainedModel, open_model, pooled
from trainer.models.settings import UseSettings
from trainer.runs.export_folder import is_export
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.models.files import save_model
from trainer.runs.saved_model import SavedModel

log = logging.getLogger(__name__)

# Else one run would have trained on what another validates or tests on, or read other pixels.
_SAME_FOR_ANY = {
    "images_hash": "images",
    "decoding": "decoding",
    "protocol": "protocol",
    "test_domain": "held-out domain",
    "test_domains": "held-out domains",
    "train_domains": "source domains",
    "seed": "seed, which draws the split",
    "image_size": "image size",
}
_SAME_TO_AVERAGE = {"backbone": "backbone", "weights_hash": "pre-trained weights"}
_INHERITED = (*_SAME_FOR_ANY, "dataset", "domains", "metric", "cache")


class _Validated(NamedTuple):
    groups: list[Scores]
    largest_logits: Tensor

    def mean(self, metric: str) -> float:
        return float(getattr(mean_scores(self.groups), metric))


def make_soup(runs: Sequence[Path], out: Path, settings: UseSettings, *, ensemble: bool) -> Record:
    if len({run.resolve() for run in runs}) < max(2, len(runs)):
        raise SettingsError("A soup takes two or more runs, each named once.")
    if not is_vacant(out):
        raise SettingsError(f"{out} already holds something. Name another folder with --out.")
    models = [open_model(run, settings) for run in runs]
    _refuse_strangers(models, ensemble)
    given = RunFolder(runs[0]).read_settings()["given"]
    # One precision chooses, tests and is recorded, or the soup would not give its own scores.
    models = [dataclasses.replace(model, runtime=models[0].runtime) for model in models]
    images = images_for(models[0], settings)
    if images.split is None:
        raise RunError("Those are not the images that the runs trained on. Leave --dataset out.")
    split, metric = images.split, models[0].record["metric"]
    images = dataclasses.replace(images, index=without_label(images.index, models[0].unlabelled))

    validate = _validator(models, images, ensemble)
    alone = [validate([number]).mean(metric) for number in range(len(models))]
    first, *others = sorted(range(len(models)), key=lambda number: -alone[number])
    chosen, best = [first], validate([first])
    for number in others:
        if (tried := validate([*chosen, number])).mean(metric) >= best.mean(metric):
            chosen, best = [*chosen, number], tried

    if len(chosen) == 1:
        log.warning(
            f"Every other run lowered the validation score, so this is {runs[first]} alone."
        )

    soup = _combined([models[number] for number in chosen], ensemble)

    def score(rows: Rows) -> Scores:
        return scores_of(images.answers(soup, np.sort(rows)).logits, images.index, np.sort(rows))

    tests, tested = held_out_line(soup.record["protocol"], split, score)
    calibration, errors = calibrate(best.groups, tests, best.largest_logits)
    seen = functools.reduce(operator.or_, (seen_by(models[one], images) for one in chosen))
    head = dataclasses.replace(soup.members[0], calibration=calibration, seen=seen)
    record = {key: value for key, value in models[0].record.items() if key in _INHERITED} | {
        "given": given,
        "source": str(images.index.source),
        "precision": soup.runtime.precision,
        "algorithm": "ensemble" if ensemble else "soup",
        "unlabelled": soup.unlabelled,
        "model_labelled": any(models[number].is_model_labelled for number in chosen),
        "networks": len(soup.members),
        "runs": [
            {"path": str(run), f"val_{metric}": alone[number], "chosen": number in chosen}
            for number, run in enumerate(runs)
        ],
        "val_accuracy": best.mean("accuracy"),
        f"val_{metric}": best.mean(metric),
        **tested,
        "calibration": errors,
    }
    with placed_whole(out) as partial:
        folder, members = RunFolder(partial), [head, *soup.members[1:]]
        for member, file in zip(members, folder.soup_models(len(members)), strict=True):
            save_model(file, member)
        folder.write_soup(record)
    return record | {"path": str(out)}


def _refuse_strangers(models: list[TrainedModel], ensemble: bool) -> None:
    first = models[0]
    for model in models:
        if not RunFolder(model.path).is_finished:
            kind = "an export" if is_export(model.path) else "a soup itself"
            raise RunError(f"{model.path} is {kind}. Name the runs that it was made of.")
        for key, meaning in (_SAME_FOR_ANY | ({} if ensemble else _SAME_TO_AVERAGE)).items():
            is_free = key == "seed" and first.record["protocol"] == OFFICIAL  # one split for all
            if model.record.get(key) != first.record.get(key) and not is_free:
                hint = " --ensemble can combine them." if key in _SAME_TO_AVERAGE else ""
                raise RunError(
                    f"{first.path} and {model.path} do not belong together: they differ in their "
                    f"{meaning}.{hint}"
                )
        if model.unlabelled != first.unlabelled:
            raise RunError(
                f"{first.path} and {model.path} differ in --unlabelled, and so in classes."
            )
        if not ensemble and len({one.record["recipe"].get("init") for one in (first, model)}) > 1:
            raise RunError(
                f"{first.path} and {model.path} went on from different models. Use --ensemble."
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
) -> Callable[[list[int]], _Validated]:
    """Scores a choice of the models. An ensemble runs each network over the images only once."""
    assert images.split is not None
    groups = [np.sort(rows) for rows in images.split.validation]

    def answers_of(model: TrainedModel) -> Answers:
        by_group = (images.answers(model, rows) for rows in groups)
        return Answers(*map(torch.cat, zip(*by_group, strict=True)))

    known = [answers_of(model) for model in models]

    def validate(chosen: list[int]) -> _Validated:
        if ensemble or len(chosen) == 1:
            answers = pooled([known[number] for number in chosen])
        else:
            answers = answers_of(_combined([models[number] for number in chosen], ensemble=False))
        pairs = zip(answers.logits.split([len(rows) for rows in groups]), groups, strict=True)
        scores = [scores_of(one, images.index, rows) for one, rows in pairs]
        return _Validated([*scores], answers.largest_logits)

    return validate


def _combined(models: list[TrainedModel], ensemble: bool) -> TrainedModel:
    members = [model.members[0] for model in models]
    return dataclasses.replace(models[0], members=members if ensemble else [_averaged(members)])


@torch.no_grad()
def _averaged(members: list[SavedModel]) -> SavedModel:
    mean = dataclasses.replace(copy.deepcopy(members[0]), algorithm="soup")
    states = (one.modules().state_dict().values() for one in [mean, *members])
    for own, *theirs in zip(*states, strict=True):
        # What no run tuned stays as it is, to the last bit.
        if own.is_floating_point() and not all(torch.equal(own, one) for one in theirs):
            own.copy_(torch.stack(theirs).mean(dim=0))
    return mean
