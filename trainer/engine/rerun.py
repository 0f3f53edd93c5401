"""Trains a run again from its record, in another folder, and says what differs."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path

import torch

from featcache.errors import SettingsError, first_few
from trainer.config.recorded import recorded_settings
from trainer.config.resolver import resolve
from trainer.config.spec import RunSpec
from trainer.data.stored_split import read_split
from trainer.engine.outcome import environment
from trainer.engine.run import carry_out
from trainer.models.files import EXPORT_CONFIG, read_file
from trainer.models.loader import why_no_model
from trainer.runs.differences import differences
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.inputs import RunInputs
from trainer.runs.run import Run

log = logging.getLogger(__name__)

# Not under `runs`, where a report could count the repetition in place of the run.
_DEFAULT_OUT = Path("reruns")
# With one of these flags, another split is asked for.
_OF_THE_SPLIT = {"split", "group_by", "seed", "protocol", "test_domain", "train_domain"}
# With one of these keys changed, other images may train.
_OF_THE_LABELS = ("label_ratio", "unlabelled", "init", "teacher_hash")


def rerun(path: Path, flags: Record, *, dry_run: bool = False) -> Record:
    """`flags` are settings of `dccl train` that override the record. The run is only read."""
    folder = _run_folder(path)
    original, inputs = Run.read(folder), RunInputs.read(folder)
    (spec,) = resolve(recorded_settings(inputs, {"out": _DEFAULT_OUT} | flags))
    spec = _with_stored_split(spec, folder, original.record, flags)
    spec = _placed(replace(spec, original=folder), folder, may_choose="out" not in flags)
    found = differences(original.record, spec.record() | environment(spec))
    if (inputs.settings.get("method") or {}).get("earlier_hashes"):
        log.warning(
            f"{path} was resumed with edited files, and keeps a copy of the last ones only."
        )
    answer = {
        "original": original.record | {"path": str(path)},
        "path": str(spec.folder.path),
        "differences": [difference._asdict() for difference in found],
        "result": None,
        "same_weights": None,
    }
    if dry_run:
        return answer
    if found:  # now, since training may take hours
        lines = [f"{what}: {then} then, {now} now" for what, then, now in found]
        log.warning(f"This differs from {path}:\n{first_few(lines)}")
    (result,) = carry_out([spec])
    return answer | {"result": result, "same_weights": _has_same_weights(folder, spec.folder)}


def _run_folder(path: Path) -> RunFolder:
    folder = RunFolder(path)
    if folder.has_begun:
        return folder
    if folder.is_soup or (path / EXPORT_CONFIG).is_file():
        kind = "a soup" if folder.is_soup else "an export"
        raise RunError(f"{path} is {kind}, which was not trained. Name a run that it was made of.")
    raise RunError(why_no_model(path))


def _with_stored_split(
    spec: RunSpec, original: RunFolder, record: Record, flags: Record
) -> RunSpec:
    """The groups and the marks of the same images may have been edited since."""
    if not (record.get("split") and spec.is_own_data) or flags.keys() & _OF_THE_SPLIT:
        return spec
    then, now = record["recipe"], spec.record()
    is_same = all(record[key] == now[key] for key in ("images_hash", "weights_hash", "protocol"))
    if not is_same or any(then.get(key) != now["recipe"].get(key) for key in _OF_THE_LABELS):
        return spec
    in_effect = spec.objective.in_effect | {"groups_hash": then["groups_hash"]}
    objective = replace(spec.objective, in_effect=in_effect)
    return replace(spec, objective=objective, split=read_split(original.path, spec.index))


def _placed(spec: RunSpec, original: RunFolder, *, may_choose: bool) -> RunSpec:
    """In a folder where it will train: a finished run there would only be read back."""
    run = original.path.resolve()
    if spec.out.resolve().is_relative_to(run):
        raise SettingsError(f"{spec.out} is within the run. Name another folder with --out.")
    numbered = (replace(spec, out=spec.out / str(number)) for number in itertools.count(2))
    for placed in itertools.chain([spec], numbered if may_choose else ()):
        if not (placed.folder.is_finished or placed.folder.path.resolve() == run):
            return replace(placed, given=placed.given | {"out": str(placed.out)})
    raise SettingsError(
        f"{spec.folder.path} is there already, and a rerun replaces nothing. Name another folder "
        "with --out."
    )


def _has_same_weights(original: RunFolder, repeated: RunFolder) -> bool | None:
    """None if the original has no model to compare with."""
    try:
        _, then = read_file(original.model)
    except RunError:
        return None
    _, now = read_file(repeated.model)
    return then.keys() == now.keys() and all(torch.equal(then[name], now[name]) for name in now)
