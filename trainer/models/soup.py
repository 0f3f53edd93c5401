"""Several runs as one model: their mean weights (Wortsman et al. 2022), or their mean prediction.

Members are chosen greedily, on source validation alone.
"""

import copy
import functools
import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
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
from trainer.models.files import save_model
from trainer.models.images import Images, images_for, seen_by
from trainer.models.loader import load_model
from trainer.models.model import Answers, Model, Network, pooled
from trainer.models.scores import GroupScores, calibrate, mean_scores, score_held_out, scores_of
from trainer.models.settings import UseSettings
from trainer.runs.folder import Record, RunError, RunFolder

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


class _Validation(NamedTuple):
    groups: list[GroupScores]
    largest_logits: Tensor

    def mean(self, metric: str) -> float:
        return float(getattr(mean_scores(self.groups), metric))


def make_soup(runs: Sequence[Path], out: Path, settings: UseSettings, *, ensemble: bool) -> Record:
    if len({run.resolve() for run in runs}) < max(2, len(runs)):
        raise SettingsError("A soup takes two or more runs, each named once.")
    if not is_vacant(out):
        raise SettingsError(f"{out} already holds something. Name another folder with --out.")
    models = [load_model(run, settings) for run in runs]
    for model in models:
        _check_same_task(models[0], model)
        if not ensemble:
            _check_weights_average(models[0], model)
    given = RunFolder(runs[0]).read_settings()["given"]
    # One precision chooses, tests and is recorded, or the soup would not give its own scores.
    models = [replace(model, runtime=models[0].runtime) for model in models]
    images = images_for(models[0], settings)
    if images.split is None:
        raise RunError("Those are not the images that the runs trained on. Leave --dataset out.")
    split, metric = images.split, models[0].record["metric"]
    images = replace(images, index=without_label(images.index, models[0].unlabelled))

    validate = _validator(models, images, ensemble)
    alone = [validate([number]).mean(metric) for number in range(len(models))]
    first, *others = sorted(range(len(models)), key=lambda number: -alone[number])
    chosen, best = [first], validate([first])
    for number in others:
        candidate = validate([*chosen, number])
        if candidate.mean(metric) >= best.mean(metric):
            chosen, best = [*chosen, number], candidate
    if len(chosen) == 1:
        log.warning(
            f"Every other run lowered the validation score, so this is {runs[first]} alone."
        )
    members = [models[number] for number in chosen]
    soup = _combined(members, ensemble)

    def score(rows: Rows) -> GroupScores:
        rows = np.sort(rows)
        return scores_of(images.answers(soup, rows).logits, images.index, rows)

    tests, test_scores = score_held_out(soup.record["protocol"], split, score)
    calibration, calibration_scores = calibrate(best.groups, tests, best.largest_logits)
    seen = functools.reduce(operator.or_, (seen_by(member, images) for member in members))
    record = {key: value for key, value in models[0].record.items() if key in _INHERITED} | {
        "given": given,
        "source": str(images.index.source),
        "precision": soup.runtime.precision,
        "algorithm": "ensemble" if ensemble else "soup",
        "unlabelled": soup.unlabelled,
        "model_labelled": any(member.is_model_labelled for member in members),
        "networks": len(soup.networks),
        **({"adapts": True} if any(member.adapts for member in members) else {}),
        "runs": [
            {"path": str(run), f"val_{metric}": alone[number], "chosen": number in chosen}
            for number, run in enumerate(runs)
        ],
        "val_accuracy": best.mean("accuracy"),
        f"val_{metric}": best.mean(metric),
        **test_scores,
        "calibration": calibration_scores,
    }
    with placed_whole(out) as partial:
        folder = RunFolder(partial)
        save_model(replace(soup, calibration=calibration, seen=seen), folder)
        folder.write_soup(record)
    return record | {"path": str(out)}


def _check_same_task(first: Model, model: Model) -> None:
    if model.kind != "run":
        kind = "an export" if model.kind == "export" else "a soup itself"
        raise RunError(f"{model.path} is {kind}. Name the runs that it was made of.")
    keys = dict(_SAME_FOR_ANY)
    if first.record["protocol"] == OFFICIAL:  # one split for every seed
        del keys["seed"]
    _check_same(first, model, keys)
    if model.unlabelled != first.unlabelled:
        raise RunError(f"{first.path} and {model.path} differ in --unlabelled, and so in classes.")


def _check_weights_average(first: Model, model: Model) -> None:
    _check_same(first, model, _SAME_TO_AVERAGE, " --ensemble can combine them.")
    if model.record["recipe"].get("init") != first.record["recipe"].get("init"):
        raise RunError(
            f"{first.path} and {model.path} were warm-started from different models. Use "
            "--ensemble."
        )
    if model.network.method:
        raise RunError(f"{model.path} predicts in its own way. Use --ensemble.")
    classifier = model.network.classifier
    if not isinstance(classifier, nn.Linear):
        raise RunError(
            f"The classifier of {model.path} has batch statistics, which averaged weights would "
            "not fit. Use --ensemble."
        )
    if classifier.state_dict().keys() != first.network.classifier.state_dict().keys():
        raise RunError(
            f"Of the classifiers of {first.path} and {model.path}, only one has a bias. Use "
            "--ensemble."
        )


def _check_same(first: Model, model: Model, meanings: dict[str, str], remedy: str = "") -> None:
    for key, meaning in meanings.items():
        if model.record.get(key) != first.record.get(key):
            raise RunError(
                f"{first.path} and {model.path} do not belong together: they differ in their "
                f"{meaning}.{remedy}"
            )


def _validator(
    models: list[Model], images: Images, ensemble: bool
) -> Callable[[list[int]], _Validation]:
    """Scores a choice of the models. An ensemble runs each network over the images only once."""
    assert images.split is not None
    groups = [np.sort(rows) for rows in images.split.validation]

    def answers_of(model: Model) -> Answers:
        by_group = (images.answers(model, rows) for rows in groups)
        return Answers(*map(torch.cat, zip(*by_group, strict=True)))

    by_model = [answers_of(model) for model in models]

    def validate(chosen: list[int]) -> _Validation:
        if ensemble or len(chosen) == 1:
            answers = pooled([by_model[number] for number in chosen])
        else:
            answers = answers_of(_combined([models[number] for number in chosen], ensemble=False))
        by_group = answers.logits.split([len(rows) for rows in groups])
        scores = [
            scores_of(logits, images.index, rows)
            for logits, rows in zip(by_group, groups, strict=True)
        ]
        return _Validation(scores, answers.largest_logits)

    return validate


def _combined(models: list[Model], ensemble: bool) -> Model:
    networks = [model.network for model in models]
    return replace(models[0], networks=networks if ensemble else [_averaged(networks)])


@torch.no_grad()
def _averaged(networks: list[Network]) -> Network:
    mean = replace(copy.deepcopy(networks[0]), algorithm="soup")
    states = [network.modules().state_dict() for network in networks]
    for name, target in mean.modules().state_dict().items():
        tensors = [state[name] for state in states]
        # What no run fine-tuned stays as it is, to the last bit.
        is_unchanged = all(torch.equal(target, tensor) for tensor in tensors)
        if target.is_floating_point() and not is_unchanged:
            target.copy_(torch.stack(tensors).mean(dim=0))
    return mean
