"""The one function from (pixels, parameters) to a batch, for building and training alike."""

import numpy as np
import torch
from torch import Tensor

from featcache.runtime import upload
from featcache.views.colour import recolour
from featcache.views.parameters import Views

# A CPU is faster on a few images at a time, which stay in its cache between the many passes.
_CPU_PIXELS_AT_ONCE = 2**18


@torch.no_grad()
def render(canvases: Tensor, views: Views, size: int) -> Tensor:
    """uint8 canvases (B, S, S, 3) to float32 images (B, 3, size, size) in [0, 1].

    The work runs where the canvases are, and never waits for a GPU.
    """
    at_once = max(1, _CPU_PIXELS_AT_ONCE // size**2) if canvases.is_cpu else len(views)
    pieces = [slice(start, start + at_once) for start in range(0, len(views), at_once)]
    with torch.autocast(canvases.device.type, enabled=False):
        images = [recolour(_crop(canvases[at], views[at], size), views[at]) for at in pieces]
    return images[0] if len(images) == 1 else torch.cat(images)


def _crop(canvases: Tensor, views: Views, size: int) -> Tensor:
    """Crop, resize and flip as two matrix products, which take a different box for each image."""
    count, canvas_size = canvases.shape[:2]
    top, left, height, width = upload(views["box"].astype(np.float32), canvases.device).unbind(1)
    flipped = upload(views["flip"], canvases.device)[:, None, None]
    down = _resampling(top, height, canvas_size, size) / 255
    across = _resampling(left, width, canvas_size, size)
    across = torch.where(flipped, across.flip(1), across)

    rows = down @ canvases.flatten(2).float()
    planes = rows.view(count, size, canvas_size, 3).permute(0, 3, 1, 2).flatten(1, 2)
    return (planes @ across.mT).view(count, 3, size, size).clamp_(0, 1)


def _resampling(start: Tensor, length: Tensor, source_size: int, size: int) -> Tensor:
    """Antialiased bilinear weights (B, size, source_size) from a span of pixels to `size`."""
    start, length = start[:, None, None], length[:, None, None]
    scale = length / size
    sources = torch.arange(source_size, device=start.device) + 0.5 - start
    targets = (torch.arange(size, device=start.device)[:, None] + 0.5) * scale
    weights = (scale.clamp(min=1) - (sources - targets).abs_()).clamp_(min=0)
    weights *= (sources > 0) & (sources < length)
    return weights.div_(weights.sum(dim=2, keepdim=True))
