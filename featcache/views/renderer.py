"""The one function from (pixels, parameters) to a batch, for building and training alike."""

import numpy as np
import torch
from torch import Tensor

from featcache.device.runtime import upload
from featcache.views.colour import colour_table, recolour
from featcache.views.parameters import NO_JITTER, Views

# A CPU is faster on a few images at a time, which stay in its cache between the many passes.
_CPU_PIXELS_AT_ONCE = 2**18
_GEOMETRY = 5  # columns of a table: the box and the flip


def render(canvases: Tensor, views: Views, size: int) -> Tensor:
    """uint8 canvases (B, S, S, 3) to float32 images (B, 3, size, size) in [0, 1].

    The work runs where the canvases are, and never waits for a GPU.
    """
    return render_table(canvases, view_table(views, canvases.device), size)


def view_table(views: Views, device: torch.device) -> Tensor:
    """All that rendering reads of the views, a row each, sent to the device in one copy."""
    columns = [views["box"], views["flip"][:, None]]
    if views["grey"].any() or (views["jitter"] != NO_JITTER).any():
        columns.append(colour_table(views))
    return upload(np.concatenate(columns, axis=1, dtype=np.float32), device)


@torch.no_grad()
def render_table(canvases: Tensor, table: Tensor, size: int) -> Tensor:
    """It branches on shapes alone, so it compiles to one graph."""
    at_once = max(1, _CPU_PIXELS_AT_ONCE // size**2) if canvases.is_cpu else len(table)
    images = []
    with torch.autocast(canvases.device.type, enabled=False):
        for piece, rows in zip(canvases.split(at_once), table.split(at_once), strict=True):
            cropped, colours = _crop(piece, rows[:, :_GEOMETRY], size), rows[:, _GEOMETRY:]
            images.append(recolour(cropped, colours) if colours.numel() else cropped)
    return images[0] if len(images) == 1 else torch.cat(images)


def _crop(canvases: Tensor, geometry: Tensor, size: int) -> Tensor:
    """Crop, resize and flip as two matrix products, which take a different box for each image."""
    count, canvas_size = canvases.shape[:2]
    top, left, height, width, flip = geometry.unbind(1)
    down = _resampling(top, height, canvas_size, size) / 255
    across = _resampling(left, width, canvas_size, size)
    across = torch.where(flip[:, None, None] > 0, across.flip(1), across)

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
