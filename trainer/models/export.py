"""A model as a folder that timm loads, with no code of ours; and as ONNX."""

import importlib.util
import itertools
import json
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_linear_bn_eval

from featcache.backbones.description import LOCAL, split_source, timm_name
from featcache.backbones.sources import blueprint
from featcache.backbones.weights import network_options
from featcache.durable import is_vacant, placed_whole
from featcache.errors import SettingsError
from featcache.settings import several
from trainer.methods.pcl import PclClassifier
from trainer.models.blanks import BLANK
from trainer.models.files import (
    EXPORT_CONFIG,
    EXPORT_HEAD,
    EXPORT_WEIGHTS,
    HEAD_AS_TRAINED,
    training_facts,
    write_file,
)
from trainer.models.images import group_column
from trainer.models.loader import load_model
from trainer.models.model import Model, Network
from trainer.models.predict import rejection
from trainer.models.settings import UseSettings
from trainer.runs.folder import Record, RunError

# An export is for sharing, so it takes nothing from a record that names this machine's folders.
_TRAINING = (
    *("dataset", "images_hash", "protocol", "seed", "precision", "metric", "weights_hash"),
    *("domains", "test_domain", "train_domains", "test_domains", "split"),
    *("val_accuracy", "test_accuracy", "test_macro_f1", "calibration"),
    "seen_test_domains",
)
_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)  # of --unknown; `largest_logits` gives any other


class _Classified(nn.Module):
    """A timm model without a head, and ours on its embedding."""

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, images: Tensor) -> Tensor:
        embedding = self.encoder(images)
        if embedding.ndim > 2:  # as in `Backbone`
            embedding = embedding.mean(dim=1 if embedding.ndim == 3 else (2, 3))
        logits: Tensor = self.head(embedding)
        return logits


def export(
    run: Path, destination: Path, *, onnx: bool = False, weights: Path | None = None
) -> Record:
    if not is_vacant(destination):
        raise SettingsError(f"{destination} already holds something. Name a new or empty folder.")
    if onnx and not importlib.util.find_spec("onnxscript"):
        raise SettingsError("--onnx needs the `onnx` extra. In a clone: pip install -e '.[onnx]'")
    model = load_model(run, UseSettings(device="cpu", weights=weights))
    network = model.plain_network("export")
    timm_model, head = _as_timm(model)
    config = _timm_config(model, timm_model, 0 if head else len(model.classes))
    config["dccl"] = _description(model) | {"classifier": network.classifier_kind}

    with placed_whole(destination) as folder:
        facts = training_facts(model.calibration, model.seen)
        write_file(folder / EXPORT_WEIGHTS, timm_model.state_dict(), facts)
        if head:
            trained = network.classifier.state_dict(prefix=HEAD_AS_TRAINED)
            write_file(folder / EXPORT_HEAD, head.state_dict() | trained, {})
        (folder / EXPORT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if onnx:
            whole = _Classified(timm_model, head).eval() if head else timm_model
            _write_onnx(whole, config, _unknowns(model), folder / "model.onnx")
        files = sorted(file.name for file in folder.iterdir())
    return {"path": str(destination.resolve()), "files": files, "classes": model.classes}


def _description(model: Model) -> Record:
    record, backbone = model.record, model.network.backbone.name
    training = {key: record[key] for key in ("algorithm", *_TRAINING) if key in record}
    training |= {"unlabelled": model.unlabelled, "model_labelled": model.is_model_labelled}
    training |= {"kept": model.kept, "group_by": group_column(model)}
    if split_source(backbone)[0] == LOCAL:
        backbone = LOCAL + backbone.removeprefix(timm_name(backbone))
    return {
        "decoding": model.decoding,
        "canvas_size": model.canvas_size,
        "backbone": backbone,
        "temperature": model.calibration.temperature if model.calibration else None,
        "training": training,
    }


@torch.no_grad()
def _folded(classifier: Any) -> nn.Module:
    """The same function in two layers: a batch norm is linear, and so are the last two."""
    (first, norm, _, _, second), last = classifier
    output = nn.Linear(second.in_features, last.out_features)
    output.load_state_dict({"weight": last.weight @ second.weight, "bias": last(second.bias)})
    layers = {"hidden": fuse_linear_bn_eval(first, norm), "relu": nn.ReLU(), "output": output}
    return nn.Sequential(OrderedDict(layers))


def _as_timm(model: Model) -> tuple[nn.Module, nn.Module | None]:
    """timm's model, and the head to put on its embedding if its own cannot be our classifier."""
    network = model.network
    if isinstance(network.classifier, PclClassifier):
        head = _folded(network.classifier)
    else:
        # Some of timm's heads have further layers, such as RepViT's batch norm.
        with suppress(RuntimeError, AttributeError, AssertionError):
            timm_model = _timm_model(model, len(model.classes))
            _check_logits(network, timm_model)
            return timm_model, None
        output = nn.Linear(network.backbone.shapes.width, len(model.classes))
        output.load_state_dict(_linear_state(model))
        head = nn.Sequential(OrderedDict(output=output))
    try:
        timm_model = _timm_model(model, 0)
        _check_logits(network, _Classified(timm_model, head))
    except (RuntimeError, AssertionError) as error:
        raise RunError(
            f"timm's {network.backbone.name} does not give this model's answers with its weights, "
            "so it cannot be exported. Use `dccl predict`."
        ) from error
    return timm_model, head


def _timm_options(model: Model, outputs: int) -> Record:
    name = model.network.backbone.name
    return network_options(name, model.image_size) | {"num_classes": outputs}


def _timm_model(model: Model, outputs: int) -> nn.Module:
    name = model.network.backbone.name
    timm_model: nn.Module = timm.create_model(
        timm_name(name), **_timm_options(model, outputs)
    ).eval()
    published: Any = timm_model.pretrained_cfg
    _copy_weights(model, timm_model, several(published["classifier"]) if outputs else ())
    return timm_model


def _timm_config(model: Model, timm_model: Any, outputs: int) -> Record:
    backbone, side = model.network.backbone, model.image_size
    options = _timm_options(model, outputs)
    return {
        "architecture": blueprint(backbone.name).architecture,
        "num_classes": outputs,
        "label_names": model.classes,
        "model_args": options,
        "pretrained_cfg": {
            "input_size": [3, side, side],
            "fixed_input_size": "img_size" in options,
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "num_classes": outputs,
            "classifier": timm_model.pretrained_cfg["classifier"],
            **backbone.normalization,
        },
    }


def _linear_state(model: Model) -> dict[str, Tensor]:
    return {"bias": torch.zeros(len(model.classes))} | model.network.classifier.state_dict()


@torch.no_grad()
def _copy_weights(model: Model, timm_model: nn.Module, heads: tuple[str, ...]) -> None:
    """A distilled model has two heads, and averages them."""
    state: dict[str, Tensor] = model.network.backbone.network.state_dict()
    for head, (name, tensor) in itertools.product(heads, _linear_state(model).items()):
        state[f"{head}.{name}"] = tensor.view_as(timm_model.get_parameter(f"{head}.{name}"))
    timm_model.load_state_dict(state)


@torch.no_grad()
def _check_logits(network: Network, exported: nn.Module) -> None:
    backbone = network.backbone
    images = torch.rand(2, 3, backbone.image_size, backbone.image_size)
    expected = network.classifier(backbone(images).embedding)
    actual = exported((images - backbone.mean) / backbone.deviation)
    torch.testing.assert_close(actual, expected, atol=1e-3 * expected.abs().max().item(), rtol=0)


def _unknowns(model: Model) -> Record:
    """All that it takes to answer `unknown` as `predict` does."""
    calibration = model.calibration
    return {
        "label": rejection(model.classes),
        "largest_logits": calibration.largest_logits if calibration else None,
        "thresholds": {rate: calibration.threshold(rate) for rate in _RATES} if calibration else {},
        "blank": BLANK,
    }


def _write_onnx(network: nn.Module, config: Record, unknowns: Record, path: Path) -> None:
    timm_config, ours = config["pretrained_cfg"], config["dccl"]
    side = timm_config["input_size"][-1]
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
    sizes = {"decoding": ours["decoding"], "canvas_size": ours["canvas_size"], "image_size": side}
    described = {
        "labels": config["label_names"],
        "preprocessing": sizes | {"mean": timm_config["mean"], "std": timm_config["std"]},
        "temperature": ours["temperature"],
        "unknown": unknowns,
    }
    for key, value in described.items():
        program.model.metadata_props[key] = json.dumps(value)
    program.save(path, external_data=False)
