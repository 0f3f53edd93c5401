"""The models in the folder of a run, a soup or an export."""

from dataclasses import dataclass
from pathlib import Path

import torch

from trainer.runs.export_folder import is_export, read_export
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.models.files import load_export, load_model
from trainer.runs.saved_model import SavedModel
from trainer.runs.seen import trained_domains


@dataclass(frozen=True)
class Start:
    """A model to go on training from. None stands for what it does not say."""

    model: SavedModel
    record: Record
    trained_hashes: frozenset[bytes] | None
    trained_domains: frozenset[str] | None


def read_start(path: Path) -> Start:
    record, (model, *others) = read_models(path, torch.device("cpu"))
    if others:
        raise RunError(
            f"{path} is an ensemble, and --init takes one network. Name one of its runs."
        )
    hashes = model.seen.hashes if model.seen else None
    return Start(model, record, hashes, trained_domains(model.seen, record))


def read_models(
    path: Path, device: torch.device, algorithm: str | None = None
) -> tuple[Record, list[SavedModel]]:
    """The record and the networks of a finished run, a soup or an export."""
    folder = RunFolder(path)
    if folder.is_finished:
        record, files = folder.read_result(), [folder.model]
    elif folder.is_soup:
        record = folder.read_soup()
        files = folder.soup_models(record["networks"])
    elif is_export(path):
        export = read_export(path)
        return export.record, [load_export(export, device)]
    else:
        raise RunError(_why_no_model(path))
    return record, [load_model(file, device, algorithm) for file in files]


def _why_no_model(path: Path) -> str:
    if not path.exists():
        return f"There is no folder {path}."
    if path.is_file():
        return f"{path} is a file. Name the folder of a run, a soup or an export."
    if (path / "settings.json").is_file():
        return f"The run {path} is unfinished. Repeat its `dccl train` command to finish it."
    if inside := sorted(path.glob("*/result.json")):
        return f"{path} holds runs. Name one of them, such as {inside[0].parent}."
    if any(path.glob("*/settings.json")):
        return f"None of the runs in {path} is finished."
    return f"{path} is not the folder of a run, a soup or an export."
