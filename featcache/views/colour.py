"""Colour jitter and greyscale for a batch in which each image has its own factors and order.

Brightness, contrast, saturation and greyscale are all blends of a pixel, its grey value and the
image's mean grey. So one batched blend applies whichever of them each image has next. Hue is no
blend: each image's blends are sorted into those before its hue shift and those after.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.views.parameters import CONTRAST, HUE, SATURATION, Views

_GREY_WEIGHTS = np.array([0.2989, 0.587, 0.114], np.float32)
_UNCHANGED = (1.0, 0.0, 0.0)
_TO_GREY = (0.0, 1.0, 0.0)
_BLENDS_BEFORE_HUE = 3
_SLOTS = 7


def colour_table(views: Views) -> NDArray[np.float32]:
    """A row for each view: its hue shift, then for each blend a 3 x 3 mixing of the channels and
    the weights of their means."""
    own, grey, mean = _blend_shares(views).T[:, :, :, None, None]
    mixings = own * np.eye(3, dtype=np.float32) + grey * _GREY_WEIGHTS
    blends = np.concatenate([mixings, mean * _GREY_WEIGHTS], axis=2)
    return np.concatenate([views["jitter"][:, HUE, None], blends.reshape(len(views), -1)], axis=1)


def recolour(images: Tensor, table: Tensor) -> Tensor:
    """Jitter, then greyscale, for images (B, 3, H, W) in [0, 1]."""
    pixels = images.flatten(2)
    for slot, blend in enumerate(table[:, 1:].unflatten(1, (_SLOTS, 4, 3)).unbind(1)):
        if slot == _BLENDS_BEFORE_HUE:
            pixels = _shift_hue(pixels, table[:, 0])
        blended = blend[:, :3] @ pixels
        if slot < _SLOTS - 1:  # greyscale takes no mean
            blended += blend[:, 3:] @ pixels.mean(dim=2, keepdim=True)
        pixels = blended.clamp_(0, 1)
    return pixels.view_as(images)


def _blend_shares(views: Views) -> np.ndarray:
    """(7, B, 3): the shares of pixel, grey and mean in six slots around the hue, then greyscale."""
    order = views["order"]
    shares = np.full((_SLOTS, len(views), 3), _UNCHANGED, np.float32)
    hue_turn = (order == HUE).argmax(axis=1)
    image, turn = np.nonzero(order != HUE)
    kind = order[image, turn]
    factor = views["jitter"][image, kind]
    slot = np.where(turn < hue_turn[image], turn, _BLENDS_BEFORE_HUE + turn - hue_turn[image] - 1)
    shares[slot, image] = np.stack(
        [factor, (1 - factor) * (kind == SATURATION), (1 - factor) * (kind == CONTRAST)], axis=1
    )
    shares[-1, views["grey"]] = _TO_GREY
    return shares


def _shift_hue(pixels: Tensor, shifts: Tensor) -> Tensor:
    red, green, blue = pixels.unbind(1)
    top = torch.maximum(torch.maximum(red, green), blue)
    chroma = top - torch.minimum(torch.minimum(red, green), blue)
    hue = torch.where(green == top, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(red == top, green - blue, hue)
    sixths = hue.div_(chroma.clamp(min=1e-12)).add_(6 * shifts[:, None])

    # Red, green and blue peak at 0, 2 and 4 sixths of the wheel, and fade between 1 and 2 away.
    away = sixths[:, None] - torch.arange(0, 6, 2, device=pixels.device)[:, None]
    fade = away.sub_((away / 6).round_(), alpha=6).abs_().sub_(1).clamp_(0, 1)
    return torch.addcmul(top[:, None], fade, chroma[:, None], value=-1)
