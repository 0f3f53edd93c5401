"""An exported folder, read back in the terms of a run's model file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from featcache.backbones.description import LOCAL, full_name
from trainer.runs.folder import Record, RunError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
HEAD = "head.safetensors"  # a classifier of several layers, which timm's model cannot hold
HEAD_AS_TRAINED = "trained."  # the start of its tensors' names there, before they were folded


@dataclass(frozen=True)
class ExportFolder:
    path: Path
    record: Record  # what it says of its training. The first release's said little
    description: Record
    timm_heads: list[str]

    def renamed(self, weights: dict[str, Tensor], head: dict[str, Tensor]) -> dict[str, Tensor]:
        """timm's names for the tensors, to a model file's."""
        starts = tuple(f"{name}." for name in self.timm_heads)
        tensors = {f"backbone.{k}": v for k, v in weights.items() if not k.startswith(starts)}
        for name, tensor in weights.items():
            if name.startswith(starts[0]):  # some heads are 1 x 1 convolutions
                own = tensor.flatten(1) if tensor.ndim > 1 else tensor
                tensors[f"classifier.{name.removeprefix(starts[0])}"] = own
        for name, tensor in head.items():
            if name.startswith(HEAD_AS_TRAINED):
                tensors[f"classifier.{name.removeprefix(HEAD_AS_TRAINED)}"] = tensor
        return tensors


def is_export(path: Path) -> bool:
    return (path / CONFIG).is_file()


def read_export(path: Path) -> ExportFolder:
    try:
        config = json.loads((path / CONFIG).read_bytes())
        own, timms = config["dccl"], config["pretrained_cfg"]
        backbone = own.get("backbone") or _tagged(config["architecture"], timms)
        if backbone == LOCAL:  # that folder stayed behind, and this one says all that it did
            backbone = full_name(f"{LOCAL}:{path}")
        basics = {"algorithm": "export", "backbone": backbone}
        preprocessing = {"decoding": own["decoding"], "image_size": timms["input_size"][-1]}
        record = basics | preprocessing | own.get("training", {})
        description = basics | {
            "algorithm": record["algorithm"],
            "classes": config["label_names"],
            "classifier": own.get("classifier", "linear"),
            "preprocessing": preprocessing,
        }
        heads = timms["classifier"]
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(
            f"{path / CONFIG} is damaged, or is not one that `dccl export` wrote "
            f"({type(error).__name__}: {error}). Export the run again."
        ) from error
    return ExportFolder(path, record, description, [heads] if isinstance(heads, str) else heads)


def _tagged(architecture: str, exported: Record) -> str:
    """The first release left out the weights' tag, on which the normalisation depends."""
    for name in (architecture, *timm.list_pretrained(f"{architecture}.*")):
        usual: Any = timm.get_pretrained_cfg(name)
        if usual and [list(usual.mean), list(usual.std)] == [exported["mean"], exported["std"]]:
            return name
    raise ValueError(f"timm has no {architecture} with that mean and deviation")
