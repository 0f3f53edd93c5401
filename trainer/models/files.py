"""`model.safetensors`: the selected weights, with all that it takes to use them."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from featcache.backbones.backbone import Backbone, backbone_with, load_backbone
from featcache.backbones.description import Shapes
from featcache.backbones.weights import untrained_network
from featcache.datasets.images import canvas_size
from featcache.errors import SettingsError
from trainer.methods.base import Sizes, built
from trainer.methods.options import options_of
from trainer.methods.pcl import PclClassifier
from trainer.methods.registry import METHODS, find_method
from trainer.recipe import LATER_FIELDS, Recipe
from trainer.models.calibration import Calibration
from trainer.runs.checkpoint import checksum, save_tensors
from trainer.runs.export_folder import HEAD, WEIGHTS, ExportFolder
from trainer.runs.folder import FORMAT_VERSION, Record, RunError, refuse_newer
from trainer.runs.saved_model import SavedModel, SavedProbe, classifier_kind
from trainer.runs.seen import Seen

_PROBE_VERSION = 2  # a probe's file alone: version 1 held every backbone


def save_model(path: Path, model: SavedModel | SavedProbe) -> None:
    if isinstance(model, SavedProbe):
        tensors, description = model.classifier.state_dict(prefix="classifier."), _of_probe(model)
    else:
        tensors, description = model.modules().state_dict(), _described(model)
    save_described(path, tensors, description | additions(model))


def additions(model: SavedModel | SavedProbe) -> Record:
    """What a reader can do without."""
    return {
        "calibration": model.calibration and asdict(model.calibration),
        "seen": model.seen and model.seen.as_record(),
    }


def save_described(path: Path, state: dict[str, Tensor], description: Record) -> None:
    tensors = {
        name: one.cpu().clone(memory_format=torch.contiguous_format) for name, one in state.items()
    }
    description = description | {"checksum": checksum(json.dumps(description), tensors)}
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
        "classifier": classifier_kind(model),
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
        values = {  # the first release reads a recipe that uses nothing later
            name: value
            for name, value in vars(recipe).items()
            if name not in LATER_FIELDS or value != getattr(Recipe, name)
        }
        description["method"] = {
            "recipe": values | {"config": config},
            "sizes": asdict(model.sizes),
        }
    return description


def load_model(path: Path, device: torch.device, algorithm: str | None = None) -> SavedModel:
    """No code is loaded from a run. `algorithm` names the file of a method that needs its own."""
    return _loaded(path, *_read_described(path), device, algorithm)


def load_export(export: ExportFolder, device: torch.device) -> SavedModel:
    file, head = export.path / WEIGHTS, {}
    own, weights = _read_described(file, may_be_bare=True)
    if export.description["classifier"] != "linear":
        head = _read_described(export.path / HEAD)[1]
    try:
        return _loaded(file, export.description | own, export.renamed(weights, head), device, None)
    except (RuntimeError, SettingsError) as error:
        raise RunError(
            f"The config.json and the weights in {export.path} do not belong together. Export the "
            "run again."
        ) from error


def _read_described(path: Path, *, may_be_bare: bool = False) -> tuple[Record, dict[str, Tensor]]:
    """The first release's exports are bare: they have no description, and so no checksum."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if may_be_bare and metadata == {"format": "pt"}:
            return {}, tensors
        description = json.loads(metadata["dccl"])
        if (version := description.get("format_version", FORMAT_VERSION)) != _PROBE_VERSION:
            refuse_newer(version, path)
        if description.pop("checksum") != checksum(json.dumps(description), tensors):
            raise ValueError("it does not match its checksum")
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise RunError(
            f"{path} is missing or damaged: {error}. Copy it again, or remove its folder and "
            "repeat the command that made it."
        ) from error
    return description, tensors


def _loaded(
    path: Path,
    description: Record,
    tensors: dict[str, Tensor],
    device: torch.device,
    algorithm: str | None,
) -> SavedModel:
    with torch.random.fork_rng(devices=[]):  # new layers draw weights, only to lose them
        if "method" in description:
            model = _with_its_method(path, description, algorithm)
            model.modules().load_state_dict(tensors)
        else:
            model = _plain(path, description, tensors)
    model.backbone.to(device)
    model.modules().to(device).eval()
    calibration, seen = description.get("calibration"), description.get("seen")
    return replace(
        model,
        calibration=calibration and Calibration(**calibration),
        seen=seen and Seen.from_record(seen),
    )


def _plain(path: Path, description: Record, tensors: dict[str, Tensor]) -> SavedModel:
    def part(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    preprocessing, classes = description["preprocessing"], description["classes"]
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
    decoding = preprocessing["decoding"]
    return SavedModel(backbone, classifier, classes, decoding, description["algorithm"])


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
    algorithm = name if name in METHODS else algorithm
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
