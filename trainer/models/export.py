"""A model as a folder that timm loads, with no code of ours; and as ONNX."""

import importlib.util
import itertools
import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_linear_bn_eval

from featcache.backbones.description import LOCAL, split_source
from featcache.backbones.sources import blueprint
from featcache.backbones.weights import network_options
from featcache.datasets.images import canvas_size
from featcache.durable import is_vacant, placed_whole
from featcache.errors import SettingsError
from featcache.settings import several
from trainer.models.model import TrainedModel, open_model
from trainer.models.settings import UseSettings
from trainer.methods.pcl import PclClassifier
from trainer.runs.export_folder import CONFIG, HEAD, HEAD_AS_TRAINED, WEIGHTS
from trainer.runs.folder import Record, RunError
from trainer.models.files import additions, save_described
from trainer.runs.saved_model import SavedModel

# An export is for sharing, so it takes nothing from a record that names this machine's folders.
_TRAINING = (
    *("dataset", "images_hash", "protocol", "seed", "precision", "metric", "weights_hash"),
    *("domains", "test_domain", "train_domains", "test_domains"),
    *("val_accuracy", "test_accuracy", "test_macro_f1", "calibration"),
)


def export(run: Path, destination: Path, *, onnx: bool = False) -> Record:
    if not is_vacant(destination):
        raise SettingsError(f"{destination} already holds something. Name a new or empty folder.")
    if onnx and not importlib.util.find_spec("onnxscript"):
        raise SettingsError("--onnx needs the `onnx` extra. In a clone: pip install -e '.[onnx]'")
    model = open_model(run, UseSettings(device="cpu"))
    saved = model.only_member("export")
    head = _folded(saved.classifier) if isinstance(saved.classifier, PclClassifier) else None
    network, config = as_timm(saved, head)
    config["dccl"] = _description(model) | {"classifier": "pcl" if head else "linear"}

    with placed_whole(destination) as folder:
        save_described(folder / WEIGHTS, network.state_dict(), additions(saved))
        if head:
            trained = saved.classifier.state_dict(prefix=HEAD_AS_TRAINED)
            save_described(folder / HEAD, head.state_dict() | trained, {})
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if onnx:
            whole = nn.Sequential(network, head).eval() if head else network
            _write_onnx(whole, config, folder / "model.onnx")
        files = sorted(file.name for file in folder.iterdir())
    return {"path": str(destination.resolve()), "files": files, "classes": saved.classes}


def _description(model: TrainedModel) -> Record:
    record, calibration, name = model.record, model.calibration, model.members[0].backbone.name
    return {
        "decoding": model.members[0].decoding,
        "canvas_size": canvas_size(model.image_size),
        "backbone": LOCAL if split_source(name)[0] == LOCAL else name,
        "temperature": calibration and calibration.temperature,
        "training": {key: record[key] for key in ("algorithm", *_TRAINING) if key in record}
        | {"unlabelled": model.unlabelled, "model_labelled": model.is_model_labelled},
    }


@torch.no_grad()
def _folded(classifier: Any) -> nn.Module:
    """The same function in two layers: a batch norm is linear, and so are the last two."""
    (first, norm, _, _, second), last = classifier
    output = nn.Linear(second.in_features, last.out_features)
    output.load_state_dict({"weight": last.weight @ second.weight, "bias": last(second.bias)})
    layers = {"hidden": fuse_linear_bn_eval(first, norm), "relu": nn.ReLU(), "output": output}
    return nn.Sequential(OrderedDict(layers))


def as_timm(saved: SavedModel, head: nn.Module | None) -> tuple[nn.Module, Record]:
    """With a `head` of its own, timm's model has none, and gives the embedding."""
    backbone, side = saved.backbone, saved.backbone.image_size
    outputs = 0 if head else len(saved.classes)
    options: Record = network_options(backbone.name, side) | {"num_classes": outputs}
    network: Any = timm.create_model(backbone.name, **options).eval()
    heads = network.pretrained_cfg["classifier"]
    try:
        _fill(network, saved, [] if head else list(several(heads)))
        _check(nn.Sequential(network, head) if head else network, saved)
    except (RuntimeError, AttributeError, AssertionError) as error:
        raise RunError(
            f"timm's {backbone.name} has a head that is not one linear layer on the embedding, so "
            "it cannot hold this model. Use `dccl predict`."
        ) from error
    return network, {
        "architecture": blueprint(backbone.name).architecture,
        "num_classes": outputs,
        "label_names": saved.classes,
        "model_args": options,
        "pretrained_cfg": {
            "input_size": [3, side, side],
            "fixed_input_size": "img_size" in options,
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "num_classes": outputs,
            "classifier": heads,
            **backbone.normalization,
        },
    }


@torch.no_grad()
def _fill(network: nn.Module, saved: SavedModel, heads: list[str]) -> None:
    """A distilled model has two heads, and averages them."""
    backbone, own = saved.backbone, saved.classifier.state_dict()
    own.setdefault("bias", torch.zeros(len(saved.classes)))
    state: dict[str, Tensor] = backbone.network.state_dict()
    for head, (name, tensor) in itertools.product(heads, own.items()):
        state[f"{head}.{name}"] = tensor.view_as(network.get_parameter(f"{head}.{name}"))
    network.load_state_dict(state)


@torch.no_grad()
def _check(network: nn.Module, saved: SavedModel) -> None:
    backbone = saved.backbone
    images = torch.rand(2, 3, backbone.image_size, backbone.image_size)
    expected = saved.classifier(backbone(images).embedding)
    found = network((images - backbone.mean) / backbone.deviation)
    torch.testing.assert_close(found, expected, atol=1e-3 * expected.abs().max().item(), rtol=0)


def _write_onnx(network: nn.Module, config: Record, path: Path) -> None:
    timms, own = config["pretrained_cfg"], config["dccl"]
    side = timms["input_size"][-1]
    program: Any = torch.onnx.export(
        network,
        (torch.zeros(2, 3, side, side),),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
        verbose=False,
    )
    # The file is for sharing, and the exporter's stack traces name this machine's folders.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    sizes = {"decoding": own["decoding"], "canvas_size": own["canvas_size"], "image_size": side}
    described = {
        "labels": config["label_names"],
        "preprocessing": sizes | {"mean": timms["mean"], "std": timms["std"]},
        "temperature": own["temperature"],
    }
    program.model.metadata_props.update({key: json.dumps(one) for key, one in described.items()})
    program.save(path, external_data=False)
