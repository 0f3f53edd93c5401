"""The frozen network's outputs for a batch of views, in the form that tables store."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from featcache.backbones.backbone import Frozen
from featcache.device.runtime import upload
from featcache.errors import CacheError
from featcache.sketch import sketch
from featcache.views.parameters import Views
from featcache.views.renderer import render


class Outputs(NamedTuple):
    sketches: Tensor  # float16 (B, all layers' channels, 1 + M)
    embeddings: Tensor  # float16 (B, D)


def frozen_outputs(
    frozen: Frozen, canvases: Tensor, views: Views, probes: int | None = None
) -> Outputs:
    """Still on the device, which this does not wait for. Without `probes`, the embedding alone."""
    embedding, maps = frozen(render(canvases, views, frozen.backbone.image_size))
    if probes is None:
        return Outputs(embedding.new_empty(len(views), 0, 1).half(), embedding.half())
    seeds = upload(views["sketch_seed"].astype(np.int64), canvases.device)
    sketches = torch.cat(
        [sketch(feature_map, seeds, layer, probes) for layer, feature_map in enumerate(maps)], dim=1
    )
    return Outputs(sketches.half(), embedding.half())


def downloaded(outputs: Outputs, backbone: str) -> Outputs:
    if not all(values.isfinite().all() for values in outputs):
        raise CacheError(
            f"{backbone} gives features that are not finite in the cache's 16-bit floats. "
            "Check the weights, or train with live anchors, without --use-cache."
        )
    return Outputs(*(values.cpu() for values in outputs))
