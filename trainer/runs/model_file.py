"""`model.safetensors`: the selected weights, with all that it takes to use them."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from featcache.backbones.backbone import Backbone, backbone_with, load_backbone
from featcache.backbones.description import Shapes
from featcache.backbones.weights import untrained_network
from featcache.cache.format.manifest import Manifest
from featcache.datasets.images import canvas_size
from featcache.datasets.index import Decoding, Index
from featcache.errors import SettingsError
from trainer.methods.base import Method, Sizes, built, overrides
from trainer.methods.options import options_of
from trainer.methods.pcl import PclClassifier
from trainer.methods.registry import find_method
from trainer.recipe import Recipe
from trainer.runs.checkpoint import checksum, save_tensors
from trainer.runs.folder import FORMAT_VERSION, RunError, refuse_newer

_PROBE_VERSION = 2  # a probe's file alone: version 1 held every backbone
_ROUNDING = 0.01  # TF32 on a GPU, against fp32 on a CPU


@dataclass(frozen=True)
class SavedModel:
    backbone: Backbone
    classifier: nn.Module
    classes: list[str]
    decoding: Decoding
    algorithm: str
    # Where prediction takes the method's own code: the method, and what it is made from.
    method: Method | None = None
    sizes: Sizes | None = None

    def modules(self) -> nn.Module:
        modules = {"backbone": self.backbone.network, "classifier": self.classifier}
        return nn.ModuleDict(modules | ({"method": self.method} if self.method else {}))


@dataclass(frozen=True)
class SavedProbe:
    """Its file names the frozen network and does not hold it. It loads as a `SavedModel`."""

    cached: Manifest
    classifier: nn.Linear
    classes: list[str]


def trained_model(backbone: Backbone, method: Method, sizes: Sizes, index: Index) -> SavedModel:
    name = method.recipe.algorithm
    plain = SavedModel(backbone, method.classifier, list(index.classes), index.decoding, name)
    is_plain = (
        _kind(plain) != "other"
        and not overrides(type(method), "predict_logits")
        and not (overrides(type(method), "edit_backbone") and _is_edited(backbone, method))
    )
    return plain if is_plain else replace(plain, method=method, sizes=sizes)


@torch.no_grad()
def _is_edited(backbone: Backbone, method: Method) -> bool:
    """An edit that acts only in training, as MixStyle's does, leaves a plain network."""
    method.eval()
    images = torch.rand(2, 3, backbone.image_size, backbone.image_size)
    try:
        expected = backbone.unfolded()(images).embedding
    except SettingsError:  # it has other tensors
        return True
    found = backbone(images.to(backbone.mean.device)).embedding.cpu()
    return found.shape != expected.shape or bool(
        (found - expected).norm() > _ROUNDING * expected.norm()
    )


def save_model(path: Path, model: SavedModel | SavedProbe) -> None:
    if isinstance(model, SavedProbe):
        return _write(path, nn.ModuleDict({"classifier": model.classifier}), _of_probe(model))
    return _write(path, model.modules(), _described(model))


def _write(path: Path, modules: nn.Module, description: dict[str, Any]) -> None:
    tensors = {
        name: one.cpu().clone(memory_format=torch.contiguous_format)
        for name, one in modules.state_dict().items()
    }
    description["checksum"] = checksum(json.dumps(description), tensors)
    # One key, because safetensors writes several in any order, and equal runs give equal files.
    save_tensors(path, tensors, {"dccl": json.dumps(description)})


def _of_probe(probe: SavedProbe) -> dict[str, Any]:
    identity = probe.cached.identity
    sizes = {name: getattr(identity, name) for name in ("decoding", "canvas_size", "image_size")}
    return {
        "format_version": _PROBE_VERSION,
        "algorithm": "probe",
        "backbone": identity.backbone,
        "frozen": {"hash": identity.weights, "file": probe.cached.origin.weights_file},
        "classes": probe.classes,
        "classifier": "linear",
        "preprocessing": sizes | identity.normalization,
    }


def _described(model: SavedModel) -> dict[str, Any]:
    backbone = model.backbone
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
    if model.method and model.sizes:
        recipe, options = model.method.recipe, options_of(model.method.Config)
        config = {name: getattr(recipe.config, name) for name in options} or None
        description["method"] = {
            "recipe": vars(recipe) | {"config": config},
            "sizes": asdict(model.sizes),
        }
    return description


def load_model(path: Path, device: torch.device, algorithm: str | None = None) -> SavedModel:
    """No code is loaded from a run. `algorithm` names the file of a method that needs its own."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["dccl"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if description["format_version"] != _PROBE_VERSION:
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
    if "method" in description:
        model = _with_its_method(path, description, algorithm)
        model.modules().load_state_dict(tensors)
        model.backbone.to(device)
        model.modules().to(device).eval()
        return model
    network = (description["backbone"], preprocessing["image_size"])
    if frozen := description.get("frozen"):
        backbone = _frozen_backbone(path, *network, frozen)
    else:
        backbone = backbone_with(*network, part("backbone."))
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


def _frozen_backbone(path: Path, name: str, image_size: int, frozen: dict[str, Any]) -> Backbone:
    file = frozen["file"] and Path(frozen["file"])
    if file and not file.is_file():
        raise RunError(
            f"{path} is a probe on the weights in {file}, which is gone. Put that file back. "
            "`dccl export` then makes a model that holds them."
        )
    backbone = load_backbone(name, image_size, file)
    if backbone.pretrained_hash != frozen["hash"]:
        raise RunError(
            f"{path} is a probe on other weights than {file or name} has now. Put the old ones "
            "back, or build the cache and fit the probe again."
        )
    return backbone


def _with_its_method(path: Path, description: dict[str, Any], algorithm: str | None) -> SavedModel:
    name, side = description["algorithm"], description["preprocessing"]["image_size"]
    if algorithm is None or (found := find_method(algorithm)).name != name:
        raise RunError(
            f"{path} predicts with the code of {name}, and no code is loaded from a run. Name that "
            "method's file, as it was then, with --algorithm. Such a model cannot be exported."
        )
    values, sizes = description["method"]["recipe"], description["method"]["sizes"]
    recipe = Recipe(
        **values | {"config": values["config"] and found.method.Config(**values["config"])}
    )
    sizes = Sizes(
        sizes["classes"],
        Shapes(**sizes["backbone"]),
        Shapes(**sizes["anchors"]),
        tuple(sizes["sources"]),
    )
    untrained = Backbone(
        description["backbone"], untrained_network(description["backbone"], side), side
    )
    method, backbone = built(found.method, recipe, sizes, untrained)
    decoding = description["preprocessing"]["decoding"]
    return SavedModel(
        backbone, method.classifier, description["classes"], decoding, name, method, sizes
    )


def _kind(model: SavedModel) -> str:
    """Tensors alone cannot tell: a cosine head has those of a linear one."""
    if model.method:
        return "other"
    if type(model.classifier) is nn.Linear:
        return "linear"
    return "pcl" if type(model.classifier) is PclClassifier else "other"
