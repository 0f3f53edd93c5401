"""The frozen network's outputs for a batch of views, in the form that tables store."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from featcache.backbones.backbone import Backbone
from featcache.errors import CacheError
from featcache.runtime import Runtime, upload
from featcache.sketch import sketch
from featcache.views.parameters import Views
from featcache.views.rendering import render


class Outputs(NamedTuple):
    sketches: NDArray[np.float16]  # (B, all taps' channels, 1 + M)
    embeddings: NDArray[np.float16]  # (B, D)


@torch.no_grad()
def frozen_outputs(
    backbone: Backbone, runtime: Runtime, canvases: NDArray[np.uint8], views: Views, probes: int
) -> Outputs:
    images = render(upload(canvases, runtime.device), views, backbone.image_size)
    with runtime.autocast():
        embedding, maps = backbone(images)
    seeds = upload(views["sketch_seed"].astype(np.int64), runtime.device)
    sketches = torch.cat([sketch(one, seeds, tap, probes) for tap, one in enumerate(maps)], dim=1)
    outputs = Outputs(sketches.half().cpu().numpy(), embedding.half().cpu().numpy())
    if not all(np.isfinite(values).all() for values in outputs):
        raise CacheError(
            f"{backbone.name} gives features that are not finite in the cache's 16-bit floats. "
            "Check the weights, or train with live anchors, without --use-cache."
        )
    return outputs
