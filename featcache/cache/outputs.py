"""The frozen network's outputs for a batch of views, in the form that tables store."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.backbones.backbone import Frozen
from featcache.backbones.blocks import tokens_entering
from featcache.cache.reader import Tokens
from featcache.device.runtime import upload
from featcache.errors import CacheError
from featcache.sketch import sketch
from featcache.views.parameters import Views
from featcache.views.renderer import render

_LARGEST_VALUE = 127


class Outputs(NamedTuple):
    sketches: Tensor  # float16 (B, all layers' channels, 1 + M)
    embeddings: Tensor  # float16 (B, D)
    tokens: Tensor  # int8 (B, positions, C)
    token_scales: Tensor  # float32 (B, positions)


def frozen_outputs(
    frozen: Frozen,
    canvases: Tensor,
    views: Views,
    probes: int | None = None,
    cut: str | None = None,
) -> Outputs:
    """Still on the device, which this does not wait for.

    Without `probes` the sketches are empty, and without `cut` the tokens that enter that block.
    """
    with ExitStack() as hooks:
        entered = hooks.enter_context(tokens_entering(frozen.backbone.network, cut)) if cut else []
        embedding, maps = frozen(render(canvases, views, frozen.backbone.image_size))
    tokens = quantized(entered[0] if cut else embedding.new_empty(len(views), 0, 1))
    if probes is None:
        return Outputs(embedding.new_empty(len(views), 0, 1).half(), embedding.half(), *tokens)
    seeds = upload(views["sketch_seed"].astype(np.int64), canvases.device)
    sketches = torch.cat(
        [sketch(feature_map, seeds, layer, probes) for layer, feature_map in enumerate(maps)], dim=1
    )
    return Outputs(sketches.half(), embedding.half(), *tokens)


def quantized(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """8-bit values, and a scale for each token: a few are a hundred times as long as the rest.

    A token that is not finite gets a scale that is not.
    """
    tokens = tokens.float()
    scales = tokens.abs().amax(dim=-1) / _LARGEST_VALUE
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)  # a token may be all zeros
    return (tokens / scales[..., None]).round().to(torch.int8), scales


def dequantized(values: Tensor, scales: Tensor) -> Tensor:
    return values * scales[..., None]


def token_errors(stored: Tokens, outputs: Outputs) -> NDArray[np.float32]:
    """For each image, how far its stored tokens are from these, over their length.

    The least noise can move a value by a step of its scale, so one step does not count.
    """
    fresh = dequantized(outputs.tokens, outputs.token_scales)
    distances = (dequantized(*map(torch.from_numpy, stored)) - fresh).abs()
    beyond = (distances - outputs.token_scales[..., None]).clamp(min=0)
    return np.asarray(beyond.norm(dim=(1, 2)) / fresh.norm(dim=(1, 2)).clamp(min=1e-12))


def downloaded(outputs: Outputs, backbone: str) -> Outputs:
    if not all(values.isfinite().all() for values in outputs if values.is_floating_point()):
        raise CacheError(
            f"{backbone} gives features that are not finite in the cache's 16-bit floats. "
            "Check the weights, or train with live anchors, without --use-cache."
        )
    return Outputs(*(values.cpu() for values in outputs))
