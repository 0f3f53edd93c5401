"""`model.safetensors`: the selected weights, with all that it takes to use them."""

import json
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from featcache.backbones.backbone import Backbone, backbone_with
from featcache.datasets.images import canvas_size
from featcache.datasets.index import Decoding
from trainer.methods.pcl import PclClassifier
from trainer.runs.checkpoint import checksum, save_tensors
from trainer.runs.folder import FORMAT_VERSION, RunError, refuse_newer


@dataclass(frozen=True)
class SavedModel:
    backbone: Backbone
    classifier: nn.Module
    classes: list[str]
    decoding: Decoding
    algorithm: str

    def modules(self) -> nn.Module:
        return nn.ModuleDict({"backbone": self.backbone.network, "classifier": self.classifier})


def save_model(path: Path, model: SavedModel) -> None:
    backbone = model.backbone
    tensors = {name: one.cpu().contiguous() for name, one in model.modules().state_dict().items()}
    description = {
        "format_version": FORMAT_VERSION,
        "algorithm": model.algorithm,
        "backbone": backbone.name,
        "classes": model.classes,
        "classifier": _kind(model),
        "preprocessing": {
            "decoding": model.decoding,
            "canvas_size": canvas_size(backbone.image_size),
            "image_size": backbone.image_size,
            **backbone.normalization,
        },
    }
    description["checksum"] = checksum(json.dumps(description), tensors)
    # One key, because safetensors writes several in any order, and equal runs give equal files.
    save_tensors(path, tensors, {"dccl": json.dumps(description)})


def load_model(path: Path, device: torch.device) -> SavedModel:
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["dccl"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        refuse_newer(description["format_version"], path)
        if description.pop("checksum") != checksum(json.dumps(description), tensors):
            raise ValueError("it does not match its checksum")
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise RunError(
            f"{path} is missing or damaged: {error}. Copy it again, or remove its folder and "
            "repeat the command that made it."
        ) from error

    def part(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    preprocessing, classes = description["preprocessing"], description["classes"]
    backbone = backbone_with(
        description["backbone"], preprocessing["image_size"], part("backbone.")
    )
    state, width = part("classifier."), backbone.shapes.width
    classifier: nn.Module
    match description["classifier"]:
        case "linear":
            classifier = nn.Linear(width, len(classes), bias="bias" in state)
        case "pcl":
            classifier = PclClassifier(width, state["1.weight"].shape[1], len(classes))
        case _:
            raise RunError(
                f"{path} has a classifier that its method's own file defined. No code is loaded "
                "from a run, so load its `classifier.*` tensors into that module yourself."
            )
    classifier.load_state_dict(state)
    return SavedModel(
        backbone.to(device),
        classifier.to(device).eval(),
        classes,
        preprocessing["decoding"],
        description["algorithm"],
    )


def _kind(model: SavedModel) -> str:
    """Tensors alone cannot tell: a cosine head has those of a linear one."""
    if type(model.classifier) is nn.Linear:
        return "linear"
    return "pcl" if type(model.classifier) is PclClassifier else "other"
