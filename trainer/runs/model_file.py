"""`model.safetensors`: the selected weights, with all that it takes to use them."""

import json
from pathlib import Path

from torch import nn

from featcache.backbones.backbone import Backbone
from featcache.datasets.decoding import canvas_size
from featcache.datasets.index import Index
from trainer.runs.checkpoint import save_tensors
from trainer.runs.folder import FORMAT_VERSION


def save_model(
    path: Path, backbone: Backbone, classifier: nn.Module, index: Index, algorithm: str
) -> None:
    state = nn.ModuleDict({"backbone": backbone.network, "classifier": classifier}).state_dict()
    description = {
        "format_version": FORMAT_VERSION,
        "algorithm": algorithm,
        "backbone": backbone.name,
        "classes": index.classes,
        "preprocessing": {
            "decoding": index.decoding,
            "canvas_size": canvas_size(backbone.image_size),
            "image_size": backbone.image_size,
            **backbone.normalization,
        },
    }
    # One key, because safetensors writes several in any order, and equal runs give equal files.
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    save_tensors(path, tensors, {"dccl": json.dumps(description)})
