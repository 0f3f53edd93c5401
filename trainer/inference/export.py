"""A model as a folder that timm loads, with no code of ours; and as ONNX."""

import importlib.util
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from featcache.backbones.weights import network_options
from featcache.datasets.images import canvas_size
from featcache.errors import SettingsError
from trainer.inference.model import open_model
from trainer.inference.settings import UseSettings
from trainer.runs.checkpoint import save_tensors
from trainer.runs.folder import Record, RunError
from trainer.runs.model_file import SavedModel


def export(run: Path, destination: Path, *, onnx: bool = False) -> Record:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise SettingsError(f"{destination} already holds something. Name a new or empty folder.")
    if onnx and not importlib.util.find_spec("onnxscript"):
        raise SettingsError("--onnx needs the `onnx` extra. In a clone: pip install -e '.[onnx]'")
    saved = open_model(run, UseSettings(device="cpu")).only_member("export")
    network, config = as_timm(saved)

    destination = destination.resolve()
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export", dir=destination) as name:
        folder = Path(name)
        tensors = {key: tensor.contiguous() for key, tensor in network.state_dict().items()}
        save_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if onnx:
            _write_onnx(network, saved.backbone.image_size, folder / "model.onnx")
        # timm looks for the config first, so it comes last.
        for file in sorted(folder.iterdir(), reverse=True):
            file.rename(destination / file.name)
    files = sorted(file.name for file in destination.iterdir())
    return {"path": str(destination), "files": files, "classes": saved.classes}


def as_timm(saved: SavedModel) -> tuple[nn.Module, Record]:
    backbone, classes = saved.backbone, saved.classes
    if not isinstance(saved.classifier, nn.Linear):
        raise RunError(
            f"A {saved.algorithm} model's classifier has several layers, and timm's models have "
            "one. Use `dccl predict`."
        )
    side = backbone.image_size
    options: Record = network_options(backbone.name, side) | {"num_classes": len(classes)}
    network: Any = timm.create_model(backbone.name, **options).eval()
    heads = network.pretrained_cfg["classifier"]
    try:
        _fill(network, saved, [heads] if isinstance(heads, str) else heads)
    except (RuntimeError, AttributeError, AssertionError) as error:
        raise RunError(
            f"timm's {backbone.name} has a head that is not one linear layer on the embedding, so "
            "it cannot hold this model. Use `dccl predict`."
        ) from error
    return network, {
        "architecture": backbone.name.partition(".")[0],
        "num_classes": len(classes),
        "label_names": classes,
        "model_args": options,
        "pretrained_cfg": {
            "input_size": [3, side, side],
            "fixed_input_size": "img_size" in options,
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "num_classes": len(classes),
            "classifier": heads,
            **backbone.normalization,
        },
        "dccl": {"decoding": saved.decoding, "canvas_size": canvas_size(side)},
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

    images = torch.rand(2, 3, backbone.image_size, backbone.image_size)
    expected = saved.classifier(backbone(images).embedding)
    found = network((images - backbone.mean) / backbone.deviation)
    torch.testing.assert_close(found, expected, atol=1e-3 * expected.abs().max().item(), rtol=0)


def _write_onnx(network: nn.Module, side: int, path: Path) -> None:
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
    program.save(path, external_data=False)
