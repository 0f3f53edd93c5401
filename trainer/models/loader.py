"""The one loader. What an earlier release wrote is upgraded here, and nowhere else."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from featcache.backbones.backbone import Backbone, backbone_with
from featcache.backbones.cut import find_cut
from featcache.backbones.description import CORRECTED, LOCAL, Shapes, full_name
from featcache.backbones.weights import untrained_network
from featcache.device.runtime import Runtime
from featcache.errors import DcclError, SettingsError
from featcache.settings import several
from trainer.data.splits import recorded_tests
from trainer.method_table import METHODS
from trainer.methods.base import Sizes, built
from trainer.methods.pcl import PclClassifier
from trainer.methods.registry import find_method
from trainer.models.calibration import Calibration
from trainer.models.files import (
    EXPORT_CONFIG,
    EXPORT_HEAD,
    EXPORT_WEIGHTS,
    HEAD_AS_TRAINED,
    Tensors,
    read_file,
    recipe_from_record,
    seen_from_record,
)
from trainer.models.model import Model, ModelKind, Network, Seen
from trainer.models.pretrained import load_pretrained
from trainer.models.settings import UseSettings
from trainer.runs.copies import UnnamedCodeError, method_copy
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.newest import newest_run, runs_in

log = logging.getLogger(__name__)


def load_model(path: Path, settings: UseSettings) -> Model:
    """The model in the folder of a finished run, a soup or an export; or a folder's newest run.

    No code is loaded from the folder. `settings.algorithm` names a method file where one is needed.
    """
    runtime = Runtime.choose(settings.device, settings.precision)
    kind, path = _model_at(path)
    folder = RunFolder(path)
    with torch.random.fork_rng(devices=[]):  # new layers draw weights, only to lose them
        if kind == "export":
            record, description, network = _read_export(path)
            networks = [network]
        elif kind == "soup":
            record = folder.read_soup()
            files = folder.soup_models(record["networks"])
            description, networks = _read_networks(files, settings)
        else:
            record = folder.read_result()
            description, networks = _read_networks([folder.model], settings)
    if settings.weights and not any(network.pretrained for network in networks):
        log.warning(f"{path} holds all of its weights, so --weights has no effect on it.")
    for network in networks:
        network.backbone.to(runtime.device)
        network.modules().to(runtime.device).eval()

    # An export answers as it does in timm and ONNX.
    precision = "fp32" if kind == "export" else record["precision"]
    is_supported = precision == "fp32" or (precision == "fp16" and runtime.is_cuda)
    if settings.precision == "auto" and is_supported:
        runtime = Runtime(runtime.device, precision)
    calibration, seen = _training_facts(description, record)
    return Model(
        path=path,
        kind=kind,
        record=record,
        networks=networks,
        classes=description["classes"],
        decoding=description["preprocessing"]["decoding"],
        calibration=calibration,
        seen=seen,
        runtime=runtime,
    )


def load_start(path: Path, settings: UseSettings) -> Model:
    """For a command whose --weights has another use too: the model takes them only if it must."""
    _, path = _model_at(path)
    try:
        return load_model(path, replace(settings, weights=None))
    except DcclError:
        if settings.weights is None:
            raise
    return load_model(path, settings)


def _model_at(path: Path) -> tuple[ModelKind, Path]:
    folder = RunFolder(path)
    if folder.is_finished:
        return "run", path
    if folder.is_soup:
        return "soup", path
    if (path / EXPORT_CONFIG).is_file():
        return "export", path
    if runs := runs_in(path):
        return "run", newest_run(runs)
    raise RunError(why_no_model(path))


def why_no_model(path: Path) -> str:
    if not path.exists():
        return f"There is no folder {path}."
    if path.is_file():
        return f"{path} is a file. Name the folder of a run, a soup or an export."
    if (path / "settings.json").is_file():
        return f"The run {path} is unfinished. Repeat its `dccl train` command to finish it."
    results = sorted(path.glob("*/result.json"))
    if results:
        return f"{path} holds runs. Name one of them, such as {results[0].parent}."
    if any(path.glob("*/settings.json")):
        return f"None of the runs in {path} is finished."
    return f"{path} is not the folder of a run, a soup or an export."


def _training_facts(description: Record, record: Record) -> tuple[Calibration | None, Seen]:
    """The first release stored neither, but its runs trained on every domain that they could."""
    calibration = None
    if description.get("calibration"):
        calibration = Calibration(**description["calibration"])
    if description.get("seen"):
        return calibration, seen_from_record(description["seen"])
    domains = frozenset(record.get("domains", ())) - set(recorded_tests(record))
    return calibration, Seen(None, domains)


def _read_networks(files: list[Path], settings: UseSettings) -> tuple[Record, list[Network]]:
    """The first file's description, and the network of each."""
    descriptions, networks = [], []
    for file in files:
        description, tensors = read_file(file)
        descriptions.append(description)
        frozen, pretrained = None, None
        if "frozen" in description:
            frozen, pretrained = load_pretrained(file, description, settings.weights)
        if "method" in description:
            network = _network_with_method(file, description, tensors, settings.algorithm, frozen)
        else:
            network = _plain_network(file, description, tensors, frozen)
        networks.append(replace(network, pretrained=pretrained))
    return descriptions[0], networks


def _plain_network(
    file: Path, description: Record, tensors: Tensors, frozen: Backbone | None = None
) -> Network:
    """Adapters are merged into its weights. `frozen` has those that the file does not."""
    name, image_size = description["backbone"], description["preprocessing"]["image_size"]
    trained = _under("backbone.", tensors)
    if frozen and not trained and frozen.image_size == image_size:
        backbone = frozen
    else:
        rest = frozen.network.state_dict() if frozen else {}
        backbone = backbone_with(name, image_size, rest | trained)
    state = _under("classifier.", tensors)
    width, classes = backbone.shapes.width, len(description["classes"])
    classifier: nn.Module
    match description["classifier"]:
        case "linear":
            classifier = nn.Linear(width, classes, bias="bias" in state)
        case "pcl":
            classifier = PclClassifier(width, state["1.weight"].shape[1], classes)
        case _:
            raise RunError(
                f"{file} has a classifier that its method's own file defined. No code is loaded "
                "from a run, so load its `classifier.*` tensors into that module yourself."
            )
    classifier.load_state_dict(state)
    return Network(backbone, classifier, description["algorithm"])


def _network_with_method(
    file: Path,
    description: Record,
    tensors: Tensors,
    algorithm: str | None,
    frozen: Backbone | None,
) -> Network:
    name = description["algorithm"]
    algorithm = name if name in METHODS else algorithm
    if algorithm is None:
        raise _code_is_needed(file, name)
    try:
        found = find_method(algorithm)
    except SettingsError as error:  # the file is gone, or half edited
        raise _code_is_needed(file, name, algorithm, str(error)) from error
    if found.name != name:
        problem = f"{algorithm} is another method, or has been edited since."
        raise _code_is_needed(file, name, algorithm, problem)
    recipe = recipe_from_record(description["method"]["recipe"], found.method)
    stored = description["method"]["sizes"]
    sizes = Sizes(
        stored["classes"],
        Shapes(**stored["backbone"]),
        Shapes(**stored["anchors"]),
        tuple(stored["sources"]),
        tuple(description["classes"]),
        stored.get("images", 0),
    )
    architecture, image_size = description["backbone"], description["preprocessing"]["image_size"]
    untrained = Backbone(architecture, untrained_network(architecture, image_size), image_size)
    if recipe.tune_last:
        _cut_as_trained(untrained, recipe.tune_last, frozen, tensors)
    method, backbone = built(found.method, recipe, sizes, untrained)
    network = Network(backbone, method.classifier, name, method, sizes)
    modules = network.modules()
    if frozen:
        kept = modules.state_dict().keys()  # the method may have taken layers out
        rest = frozen.network.state_dict(prefix="backbone.")
        tensors = {key: tensor for key, tensor in rest.items() if key in kept} | tensors
    modules.load_state_dict(tensors)
    return network


def _cut_as_trained(
    backbone: Backbone, count: int, frozen: Backbone | None, tensors: Tensors
) -> None:
    """The method gets the same maps, and finds the same layers frozen. The weights go in first,
    since a cut keeps what the frozen layers hand to each block, such as a bias by position."""
    known = (frozen.network.state_dict(prefix="backbone.") if frozen else {}) | tensors
    for key, tensor in backbone.network.state_dict(prefix="backbone.").items():
        if key in known and known[key].shape == tensor.shape:
            tensor.copy_(known[key])
    backbone.start_at(find_cut(backbone, count))


def _code_is_needed(file: Path, name: str, named: str = "", problem: str = "") -> RunError:
    reason = (
        f"{file} predicts with the code of {name}, so it cannot be exported, and no code is loaded "
        "from a run unless you name it."
    )
    reason = f"{problem}\n{reason}".lstrip()
    copy = method_copy(RunFolder(file.parent), name)
    if copy is None or Path(named).expanduser().resolve() == copy.resolve():
        return RunError(f"{reason} Name that method's file, as it was then, with --algorithm.")
    reason += " Its folder keeps a copy of that method. If you trust that code, run:"
    return UnnamedCodeError(reason, ["evaluate", str(file.parent)], copy)


def _read_export(path: Path) -> tuple[Record, Record, Network]:
    """Its record, its description in the terms of a run's model file, and its network."""
    record, description, timm_heads = _read_export_config(path)
    facts, weights = read_file(path / EXPORT_WEIGHTS, may_be_bare=True)
    tensors = _from_timm_names(weights, timm_heads)
    if not timm_heads:
        _, head = read_file(path / EXPORT_HEAD)
        for name, tensor in _under(HEAD_AS_TRAINED, head).items():
            tensors[f"classifier.{name}"] = tensor
    try:
        network = _plain_network(path / EXPORT_WEIGHTS, description, tensors)
    except (RuntimeError, SettingsError) as error:
        raise RunError(
            f"The config.json and the weights in {path} do not belong together. Export the run "
            "again."
        ) from error
    return record, description | facts, network


def _read_export_config(path: Path) -> tuple[Record, Record, tuple[str, ...]]:
    """The first release left out `backbone`, `classifier` and `training`."""
    try:
        config = json.loads((path / EXPORT_CONFIG).read_bytes())
        ours, timm_config = config["dccl"], config["pretrained_cfg"]
        backbone = ours.get("backbone") or _tagged_name(config["architecture"], timm_config)
        if backbone in (LOCAL, LOCAL + CORRECTED):
            # That folder stayed behind, and this one says all that it did.
            backbone = full_name(f"{LOCAL}:{path}") + backbone.removeprefix(LOCAL)
        preprocessing = {"decoding": ours["decoding"], "image_size": timm_config["input_size"][-1]}
        record = {"algorithm": "export", "backbone": backbone, **preprocessing}
        record |= ours.get("training", {})
        description = {
            "algorithm": record["algorithm"],
            "backbone": backbone,
            "classes": config["label_names"],
            "classifier": ours.get("classifier", "linear"),
            "preprocessing": preprocessing,
        }
        timm_heads = several(timm_config["classifier"]) if config["num_classes"] else ()
        return record, description, timm_heads
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(
            f"{path / EXPORT_CONFIG} is damaged, or is not one that `dccl export` wrote "
            f"({type(error).__name__}: {error}). Export the run again."
        ) from error


def _tagged_name(architecture: str, timm_config: Record) -> str:
    """With the tag of weights that are normalised as the export is."""
    normalization = [timm_config["mean"], timm_config["std"]]
    for name in (architecture, *timm.list_pretrained(f"{architecture}.*")):
        published: Any = timm.get_pretrained_cfg(name)
        if published and [list(published.mean), list(published.std)] == normalization:
            return name
    raise ValueError(f"timm has no {architecture} with that mean and deviation")


def _from_timm_names(weights: Tensors, heads: tuple[str, ...]) -> Tensors:
    """A distilled model has two heads, which an export fills alike."""
    prefixes = tuple(f"{head}." for head in heads)
    tensors = {
        f"backbone.{name}": tensor
        for name, tensor in weights.items()
        if not name.startswith(prefixes)
    }
    for prefix in prefixes[:1]:
        for name, tensor in _under(prefix, weights).items():
            # Some heads are 1 x 1 convolutions.
            tensors[f"classifier.{name}"] = tensor.flatten(1) if tensor.ndim > 1 else tensor
    return tensors


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
