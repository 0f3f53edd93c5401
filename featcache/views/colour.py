"""Colour jitter and greyscale for a batch in which each image has its own factors and order.

Brightness, contrast, saturation and greyscale are all blends of a pixel, its grey value and the
image's mean grey. So one batched blend applies whichever of them each image has next. Hue is no
blend: each image's blends are sorted into those before its hue shift and those after.
"""

import numpy as np
import torch
from torch import Tensor

from featcache.runtime import upload
from featcache.views.parameters import CONTRAST, HUE, SATURATION, Views

_GREY_WEIGHTS = np.array([0.2989, 0.587, 0.114], np.float32)
_UNCHANGED = (1.0, 0.0, 0.0)
_TO_GREY = (0.0, 1.0, 0.0)
_BLENDS_BEFORE_HUE = 3


def recolour(images: Tensor, views: Views) -> Tensor:
    """Jitter, then greyscale, for images (B, 3, H, W) in [0, 1]."""
    pixels = images.flatten(2)
    shifts = views["jitter"][:, HUE]
    for slot, shares in enumerate(_blend_shares(views)):
        if slot == _BLENDS_BEFORE_HUE and shifts.any():
            pixels = _shift_hue(pixels, upload(shifts, pixels.device))
        if (shares != _UNCHANGED).any():
            pixels = _blend(pixels, shares)
    return pixels.view_as(images)


def _blend_shares(views: Views) -> np.ndarray:
    """(7, B, 3): the shares of pixel, grey and mean in six slots around the hue, then greyscale."""
    order = views["order"]
    shares = np.full((7, len(views), 3), _UNCHANGED, np.float32)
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


def _blend(pixels: Tensor, shares: np.ndarray) -> Tensor:
    own, grey, mean = shares.T[:, :, None, None]
    mixing = own * np.eye(3, dtype=np.float32) + grey * _GREY_WEIGHTS
    blended = upload(mixing, pixels.device) @ pixels
    if mean.any():
        blended += upload(mean * _GREY_WEIGHTS, pixels.device) @ pixels.mean(dim=2, keepdim=True)
    return blended.clamp_(0, 1)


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
