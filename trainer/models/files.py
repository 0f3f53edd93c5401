"""A model's files: tensors, with a description of all that it takes to use them."""

import base64
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors
import torch
from torch import Tensor, nn

from featcache.backbones.lora import is_adapter
from featcache.cache.format.identity import Identity
from featcache.datasets.index import FILE_FACTS
from trainer.methods.base import Method
from trainer.methods.options import options_of
from trainer.methods.registry import config_class
from trainer.models.calibration import Calibration
from trainer.models.model import Model, Network, Seen
from trainer.recipe import RECIPE_DEFAULTS, Recipe
from trainer.runs.checkpoint import checksum, save_tensors
from trainer.runs.folder import FORMAT_VERSION, Record, RunError, RunFolder, refuse_newer

EXPORT_CONFIG = "config.json"
EXPORT_WEIGHTS = "model.safetensors"
EXPORT_HEAD = "head.safetensors"  # a classifier that timm's model cannot hold
HEAD_AS_TRAINED = "trained."  # the prefix of its tensors there, as they were before folding

# A file has the lowest version that can hold it. Version 1 holds a whole, plain backbone.
_PROBE_VERSION = 2  # names its backbone's weights
_PARTIAL_VERSION = 3  # has adapters, or names those weights and holds what differs from them

Tensors = dict[str, Tensor]


def save_model(model: Model, folder: RunFolder) -> None:
    """A file for each network. Each describes the whole model, and the loader asks the first."""
    files = folder.soup_models(len(model.networks))
    for network, file in zip(model.networks, files, strict=True):
        description = _describe(model, network) | training_facts(model.calibration, model.seen)
        state = network.modules().state_dict()
        if network.pretrained:
            description["frozen"] = network.pretrained.to_record()
            state = network.pretrained.changed(state)
        if network.pretrained or any(map(is_adapter, state)):
            description["format_version"] = _PARTIAL_VERSION
        write_file(file, state, description)


def save_probe(
    folder: RunFolder,
    classifier: nn.Linear,
    *,
    cached: Identity,
    weights_file: str | None,
    classes: list[str],
    calibration: Calibration,
    seen: Seen,
) -> None:
    """Its file names the frozen network, which was never built. It loads as any model does."""
    description = {
        "format_version": _PROBE_VERSION,
        "algorithm": "probe",
        "backbone": cached.backbone,
        "frozen": {"hash": cached.weights, "file": weights_file},
        "classes": classes,
        "classifier": "linear",
        "preprocessing": {
            "decoding": cached.decoding,
            "canvas_size": cached.canvas_size,
            "image_size": cached.image_size,
            **cached.normalization,
        },
        **training_facts(calibration, seen),
    }
    write_file(folder.model, classifier.state_dict(prefix="classifier."), description)


def _describe(model: Model, network: Network) -> Record:
    description = {
        "format_version": FORMAT_VERSION,
        "algorithm": network.algorithm,
        "backbone": network.backbone.name,
        "classes": model.classes,
        "classifier": network.classifier_kind,
        "preprocessing": {
            "decoding": model.decoding,
            "canvas_size": model.canvas_size,
            "image_size": model.image_size,
            **network.backbone.normalization,
        },
    }
    if network.method and network.sizes:
        recipe = recipe_to_record(network.method)
        description["method"] = {"recipe": recipe, "sizes": asdict(network.sizes)}
    return description


def recipe_to_record(method: Method) -> Record:
    names = options_of(config_class(type(method)))
    return vars(method.recipe) | {"config": {name: getattr(method.config, name) for name in names}}


def recipe_from_record(record: Record, method: type[Method]) -> Recipe:
    """An older file holds sixteen options beside the settings, and may lack later settings."""
    config = config_class(method)
    stored = record | (record["config"] or {})
    options = {name: stored[name] for name in options_of(config) if name in stored}
    settings = {name: record[name] for name in RECIPE_DEFAULTS if name in record}
    return Recipe(**settings, config=config(**options))


def training_facts(calibration: Calibration | None, seen: Seen) -> Record:
    """The part of a description that an export's weights carry too."""
    return {
        "calibration": asdict(calibration) if calibration else None,
        "seen": _seen_to_record(seen),
    }


def _seen_to_record(seen: Seen) -> Record | None:
    if seen.hashes is None:
        return None
    return {
        "hashes": _hashes_to_text(seen.hashes),
        "domains": sorted(seen.domains),
        "negatives": seen.negatives,
        "validated": _hashes_to_text(seen.validated),
        "tested": _hashes_to_text(seen.tested),
        "inherited": _hashes_to_text(seen.inherited),
    }


def seen_from_record(record: Record) -> Seen:
    return Seen(
        _hashes_from_text(record["hashes"]),
        frozenset(record["domains"]),
        record.get("negatives", True),
        _hashes_from_text(record.get("validated", "")),
        _hashes_from_text(record.get("tested", "")),
        _hashes_from_text(record.get("inherited", "")),
    )


def _hashes_to_text(hashes: frozenset[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(hashes))).decode()


def _hashes_from_text(text: str) -> frozenset[bytes]:
    return frozenset(map(bytes, np.frombuffer(base64.b64decode(text), FILE_FACTS["hash"])))


def write_file(path: Path, state: Tensors, description: Record) -> None:
    tensors = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in state.items()
    }
    description = description | {"checksum": checksum(json.dumps(description), tensors)}
    # One key, because safetensors writes several in any order, and equal runs give equal files.
    save_tensors(path, tensors, {"dccl": json.dumps(description)})


def read_file(path: Path, *, may_be_bare: bool = False) -> tuple[Record, Tensors]:
    """The first release's exports are bare: they have no description, and so no checksum."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if may_be_bare and metadata == {"format": "pt"}:
            return {}, tensors
        description = json.loads(metadata["dccl"])
        refuse_newer(description.get("format_version", FORMAT_VERSION), path, _PARTIAL_VERSION)
        if description.pop("checksum") != checksum(json.dumps(description), tensors):
            raise ValueError("it does not match its checksum")
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise RunError(
            f"{path} is missing or damaged: {error}. Copy it again, or remove its folder and "
            "repeat the command that made it."
        ) from error
    return description, tensors
