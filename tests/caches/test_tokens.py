"""Caches of tokens: the input of a network's last blocks, in 8 bits."""

import numpy as np
import pytest
import torch

from featcache.cache.freshness import network_of
from featcache.cache.outputs import dequantized
from featcache.cache.reader import open_cache
from featcache.views.parameters import plain_views
from featcache.views.renderer import render


@pytest.fixture(scope="session")
def vit(random_weights):
    """A transformer of six blocks, which sees four patches and its class token."""
    return {"backbone": "test_vit", "weights": random_weights("test_vit")}


def entering(cache, block, rows, views):
    """What enters that block, by a hook of the test's own."""
    backbone, seen = network_of(cache), []
    module = backbone.network.get_submodule(block)
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    with torch.no_grad():
        backbone(render(torch.from_numpy(cache.table("pixels").read(rows)), views, 32))
    return seen[0] if seen[0].ndim == 3 else seen[0].flatten(2).mT


@pytest.mark.parametrize(("format_name", "block"), [("zarr", "blocks.4"), ("hdf5", "layer3")])
def test_tokens_are_the_blocks_input_to_half_a_step(build, vit, format_name, block):
    network = vit if block == "blocks.4" else {}
    cache = open_cache(build(tune_last=2, format=format_name, **network))
    assert (cache.identity.format_version, cache.identity.cut) == (3, block)
    rows, numbers = np.array([53, 0, 7, 7]), np.array([1, 0, 0, 1])
    plain = plain_views(len(rows), cache.identity.canvas_size)
    for chosen, views in ((None, plain), (numbers, cache.views[numbers, rows])):
        values, scales = map(torch.from_numpy, cache.tokens(rows, chosen))
        assert (values.dtype, scales.dtype) == (torch.int8, torch.float32)
        assert (values.abs().amax(dim=2) == 127).all()
        error = dequantized(values, scales) - entering(cache, block, rows, views)
        assert (error.abs() <= 0.501 * scales[..., None]).all()
