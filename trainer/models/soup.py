"""Several runs as one model: their mean weights (Wortsman et al. 2022), or their mean prediction.

Or one run, mixed with the weights that it started from. Members and shares are chosen on source
validation alone.
"""

import copy
import functools
import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from featcache.durable import is_vacant, placed_whole
from featcache.errors import SettingsError
from featcache.stores.table import Rows
from trainer.data.stored_split import read_split, write_split
from trainer.method_table import METHODS, PROBE
from trainer.methods.registry import find_method
from trainer.models.files import Tensors, save_model
from trainer.models.images import Images, seen_by
from trainer.models.loader import load_start
from trainer.models.model import Answers, Model, Network, pooled
from trainer.models.out_of_fold import OutOfFold
from trainer.models.scores import (
    GroupScores,
    add_details_by_domain,
    calibrate,
    class_record,
    score_held_out,
    scores_of,
)
from trainer.models.settings import UseSettings
from trainer.models.soup_checks import (
    SAME_FOR_ANY,
    check_has_start,
    check_same_task,
    check_weights_average,
)
from trainer.models.soup_validation import (
    Validation,
    own_images,
    shared_tokens,
    validation_answers,
    validation_groups,
    validation_of,
)
from trainer.models.start import starting_state
from trainer.runs.copies import keep_method
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.newest import runs_in

log = logging.getLogger(__name__)

_INHERITED = (*SAME_FOR_ANY, "dataset", "domains", "metric", "cache")
_SHARES = [tenths / 10 for tenths in range(11)]  # of the start


def make_soup(
    runs: Sequence[Path], out: Path, settings: UseSettings, *, ensemble: bool, uniform: bool = False
) -> Record:
    if len({run.resolve() for run in runs}) < max(2, len(runs)):
        raise SettingsError(
            "A soup takes two or more runs, each named once, or one with --towards-start."
        )
    _refuse_unless_vacant(out)
    models = [_member(run, settings) for run in runs]
    if settings.weights and not any(model.network.pretrained for model in models):
        raise SettingsError(
            "These runs hold all of their weights, so --weights has no effect without "
            "--towards-start."
        )
    models = [_whole_if_probe(model) for model in models]
    for model in models:
        check_same_task(models[0], model)
        if not ensemble:
            check_weights_average(models[0], model)
    given = RunFolder(runs[0]).read_settings()["given"]
    # One precision chooses, tests and is recorded, or the soup would not give its own scores.
    models = [replace(model, runtime=models[0].runtime) for model in models]
    images, metric = own_images(models, settings), models[0].record["metric"]

    validate = _validator(models, images, ensemble)
    chosen = list(range(len(models)))
    alone = [validate([number]) for number in chosen]
    chosen, best = (chosen, validate(chosen)) if uniform else _greedy(alone, validate, metric)
    if len(chosen) == 1:
        log.warning(
            f"Every other run lowered the validation score, so this is {runs[chosen[0]]} alone."
        )
    members = [models[number] for number in chosen]
    record = _inherited(models[0]) | {
        "given": given,
        "algorithm": "ensemble" if ensemble else "soup",
        "kind": "uniform" if uniform else "greedy",
        "runs": [
            {"path": str(run), **alone[number].record(metric), "chosen": number in chosen}
            for number, run in enumerate(runs)
        ],
    }
    soup = _combined(members, ensemble)
    return _test_and_save(soup, members, images, best, record, out, settings)


def towards_start(
    run: Path, out: Path, settings: UseSettings, *, init: Path | None = None
) -> Record:
    """WiSE-FT (Wortsman et al. 2022). `settings.weights` or `init` is a start that has moved."""
    _refuse_unless_vacant(out)
    model = _member(run, settings)
    check_has_start(model)
    given = RunFolder(run).read_settings()["given"]
    start = starting_state(model, weights=settings.weights, init=init)
    images, metric = own_images([model], settings), model.record["metric"]

    def mixed(share: float) -> Model:
        return replace(model, networks=[_interpolated(model.network, start, share)])

    tried = {
        share: validation_of(images, validation_answers(mixed(share), images)) for share in _SHARES
    }
    # Few validation images give many ties, which the loss breaks.
    loss = "balanced_loss" if metric == "balanced_accuracy" else "loss"
    best = max(tried, key=lambda share: (tried[share].mean(metric), -tried[share].mean(loss)))
    if best == 0:
        log.warning(f"No share of the start validated better, so this is {run} as it is.")
    record = _inherited(model) | {
        "given": given,
        "algorithm": "soup",
        "kind": "towards-start",
        "runs": [{"path": str(run), **tried[0].record(metric), "chosen": True}],
        "share": best,
        "shares": [
            {"share": share, **scores.record(metric, "loss", loss)}
            for share, scores in tried.items()
        ],
    }
    return _test_and_save(mixed(best), [model], images, tried[best], record, out, settings)


def _greedy(
    alone: list[Validation], validate: Callable[[list[int]], Validation], metric: str
) -> tuple[list[int], Validation]:
    first, *others = sorted(range(len(alone)), key=lambda number: -alone[number].mean(metric))
    chosen, best = [first], validate([first])
    for number in others:
        candidate = validate([*chosen, number])
        if candidate.mean(metric) >= best.mean(metric):
            chosen, best = [*chosen, number], candidate
    return chosen, best


def _refuse_unless_vacant(out: Path) -> None:
    if not is_vacant(out):
        raise SettingsError(f"{out} already holds something. Name another folder with --out.")


def _member(run: Path, settings: UseSettings) -> Model:
    """Here a folder of runs must not stand for its newest."""
    if not RunFolder(run).has_begun and runs_in(run):
        raise RunError(f"{run} holds runs. Name each of them, as {run / '*'} does.")
    return load_start(run, settings)


def _whole_if_probe(model: Model) -> Model:
    """A soup of probes holds its backbone, which earlier releases can read."""
    if model.network.algorithm != PROBE:
        return model
    return replace(model, networks=[replace(model.network, pretrained=None)])


def _inherited(model: Model) -> Record:
    return {key: value for key, value in model.record.items() if key in _INHERITED}


def _test_and_save(
    soup: Model,
    members: list[Model],
    images: Images,
    validation: Validation,
    record: Record,
    out: Path,
    settings: UseSettings,
) -> Record:
    """The only look at the held-out images, once all is chosen."""
    assert images.split is not None

    def score(rows: Rows) -> GroupScores:
        rows = np.sort(rows)
        return scores_of(images.answers(soup, rows).logits, images.index, rows)

    metric = record["metric"]
    tests, test_scores = score_held_out(record["protocol"], images.split, score)
    largest_logits = validation.answers.largest_logits
    calibration, calibration_scores = calibrate(validation.groups, tests, largest_logits)
    add_details_by_domain(test_scores, images.split, soup.classes, calibration, tests)
    folds = max(member.record.get("folds") or 0 for member in members)
    seen = functools.reduce(operator.or_, (seen_by(member, images) for member in members))
    seen_tests = {name for member in members for name in member.record.get("seen_test_domains", ())}
    record = record | {
        "source": str(images.index.source),
        "precision": soup.runtime.precision,
        "unlabelled": soup.unlabelled,
        "model_labelled": any(member.is_model_labelled for member in members),
        "networks": len(soup.networks),
        **({"kept": members[0].kept} if members[0].kept else {}),
        **({"seen_test_domains": sorted(seen_tests)} if seen_tests else {}),
        **({"tokens": shared_tokens(members)} if images.tokens else {}),
        **({"adapts": True} if any(member.adapts for member in members) else {}),
        **validation.record(metric),
        **test_scores,
        **class_record(images.split, soup.classes, validation.groups, tests),
        **({"folds": folds} if folds else {}),
        "calibration": calibration_scores,
    }
    with placed_whole(out) as partial:
        folder = RunFolder(partial)
        save_model(replace(soup, calibration=calibration, seen=seen), folder)
        _keep_named_method(soup, folder, settings.algorithm)
        if images.split.is_grouped:
            write_split(partial, images.index, read_split(members[0].path, images.index))
        if folds:
            rows = np.concatenate(validation_groups(images))
            OutOfFold(images.index.files["hash"][rows], validation.answers).save(folder)
        folder.write_soup(record)
    return record | {"path": str(out)}


def _keep_named_method(soup: Model, folder: RunFolder, algorithm: str | None) -> None:
    """An ensemble whose member predicts with a user's code needs it as that run does."""
    needed = {network.algorithm for network in soup.networks if network.method} - METHODS.keys()
    if needed and algorithm and (files := find_method(algorithm).files):
        keep_method(folder, files.copy)


def _validator(
    models: list[Model], images: Images, ensemble: bool
) -> Callable[[list[int]], Validation]:
    """Scores a choice of the models. An ensemble runs each network over the images only once."""
    by_model = [validation_answers(model, images) for model in models]

    def validate(chosen: list[int]) -> Validation:
        if ensemble or len(chosen) == 1:
            return validation_of(images, pooled([by_model[number] for number in chosen]))
        if any(models[number].record.get("folds") for number in chosen):
            # Of probes on one network, the mean weights give the mean logits.
            logits = torch.stack([by_model[number].logits for number in chosen]).mean(dim=0)
            return validation_of(images, Answers(logits, logits.amax(dim=1)))
        soup = _combined([models[number] for number in chosen], ensemble=False)
        return validation_of(images, validation_answers(soup, images))

    return validate


def _combined(models: list[Model], ensemble: bool) -> Model:
    networks = [model.network for model in models]
    return replace(models[0], networks=networks if ensemble else [_averaged(networks)])


@torch.no_grad()
def _averaged(networks: list[Network]) -> Network:
    """Adapters were merged on loading, and so any ranks and seeds mix. Their factors would not."""
    mean = replace(copy.deepcopy(networks[0]), algorithm="soup")
    if not all(network.pretrained for network in networks):
        mean = replace(mean, pretrained=None)
    states = [network.modules().state_dict() for network in networks]
    for name, target in mean.modules().state_dict().items():
        tensors = [state[name] for state in states]
        # What no run fine-tuned stays as it is, to the last bit.
        is_unchanged = all(torch.equal(target, tensor) for tensor in tensors)
        if target.is_floating_point() and not is_unchanged:
            target.copy_(torch.stack(tensors).mean(dim=0))
    return mean


@torch.no_grad()
def _interpolated(network: Network, start: Tensors, share: float) -> Network:
    mixed = replace(copy.deepcopy(network), algorithm="soup")
    for name, target in mixed.modules().state_dict().items():
        if target.is_floating_point() and name in start:
            target.lerp_(start[name].to(target.device), share)
    return mixed
