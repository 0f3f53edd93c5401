"""Caches of tokens: the input of a network's last blocks, in 8 bits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from featcache import CachedDataset, CacheError
from featcache.cache.build.builder import build_cache
from featcache.cache.format.manifest import read_manifest
from featcache.cache.freshness import network_of
from featcache.cache.outputs import dequantized, quantized
from featcache.cache.reader import open_cache
from featcache.settings import BuildSettings
from featcache.stores import STORES
from featcache.stores.shards import write_shard
from featcache.views.parameters import plain_views
from featcache.views.renderer import render
from tests.caches.files import edit_manifest, flip_a_bit, remedy, values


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
        stored, scales = map(torch.from_numpy, cache.tokens(rows, chosen))
        assert (stored.dtype, scales.dtype) == (torch.int8, torch.float32)
        assert (stored.abs().amax(dim=2) == 127).all()
        error = dequantized(stored, scales) - entering(cache, block, rows, views)
        assert (error.abs() <= 0.501 * scales[..., None]).all()


@given(arrays(np.float32, (2, 3, 5), elements=st.floats(-(2.0**120), 2.0**120, width=32)))
def test_tokens_of_any_length_keep_their_own_precision(tokens):
    tokens[0, 0] = 0
    tokens = torch.from_numpy(tokens)
    stored, scales = quantized(tokens)
    assert not stored[0, 0].any()
    allowed = tokens.abs().amax(dim=2, keepdim=True) / 253 + 1e-37
    assert ((dequantized(stored, scales) - tokens).abs() <= allowed).all()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_token_that_is_not_finite_shows_in_its_scale(value):
    _, scales = quantized(torch.tensor([[[1.0, value], [1.0, 2.0]]]))
    assert scales.isfinite().tolist() == [[False, True]]


def test_tokens_that_overflow_are_not_stored(dccl, shapes, tiny, vit):
    weights = safetensors.torch.load_file(vit["weights"])
    weights["blocks.3.mlp.fc2.bias"][0] = weights["blocks.3.attn.proj.bias"][0] = 3e38
    safetensors.torch.save_file(weights, "huge.safetensors")
    flags = tiny | vit | {"dataset": shapes, "weights": "huge.safetensors"}
    assert "not finite" in dccl("cache", "build", views=0, tune_last=2, fails=True, **flags).err
    assert not list(Path("caches").rglob("c.*"))


def test_too_many_blocks_are_refused_before_anything_is_written(dccl, shapes, tiny):
    for words in ((), ("--dry-run",)):
        refused = dccl("cache", "build", *words, dataset=shapes, tune_last=5, fails=True, **tiny)
        assert "--tune-last 5 is too many" in refused.err
    assert not Path("caches").exists()


def test_a_network_that_cannot_be_run_from_its_cut_is_refused(dccl, shapes):
    flags = {"dataset": shapes, "backbone": "xcit_nano_12_p16_224", "image_size": 32, "views": 0}
    refused = dccl("cache", "build", "--dry-run", tune_last=2, fails=True, **flags)
    assert "--tune-last cannot run" in refused.err


def test_the_estimate_counts_tokens_and_commands_show_them(dccl, shapes, tiny):
    flags = tiny | {"dataset": shapes, "views": 0, "tune_last": 4, "image_size": 64}
    estimate = dccl("cache", "build", "--dry-run", "--json", **flags).json
    built = dccl("cache", "build", "--json", **flags).json
    assert (built["tune_last"], built["pixels"], built["format_version"]) == (4, False, 3)
    assert estimate["bytes"] == pytest.approx(built["bytes"], rel=0.05)
    assert "tokens for --tune-last 4" in dccl("cache", "build", "--dry-run", **flags).out
    assert "last 4" in dccl("cache", "list").out


@pytest.mark.slow
def test_other_tables_are_shared_and_tokens_only_at_the_same_cut(build, vit):
    def shared(first, second):
        files = (path.relative_to(first) for path in first.rglob("c.*"))
        return {
            file.parent.stem
            for file in files
            if (second / file).exists() and (first / file).samefile(second / file)
        }

    ordinary, two = build(views=1, **vit), build(views=1, tune_last=2, **vit)
    assert shared(ordinary, two) == set(read_manifest(ordinary).tables)
    assert shared(two, build(views=1, tune_last=3, **vit)) == shared(ordinary, two)
    assert shared(two, build(views=0, tune_last=2, **vit)) == {"tokens", "token_scales"}
    with pytest.raises(CacheError, match="holds no tokens"):
        open_cache(ordinary).tokens([0])


@pytest.mark.slow
def test_a_grown_cache_copies_the_tokens_of_its_own_cut_alone(dccl, build, shapes, tiny, vit):
    flags = tiny | vit | {"dataset": shapes, "views": 1}
    for tune_last in (1, 2):  # of the same shape
        build(tune_last=tune_last, **flags)
    shutil.copy(shapes / "red/bar/000.png", shapes / "blue/bar/new.png")
    grown = dccl("cache", "build", "--json", tune_last=2, **flags).json
    assert grown["images_computed"] == 1
    assert ["last2" in path for path in grown["stale_caches"]] == [True]
    assert values(grown["path"]) == values(build(tune_last=2, cache_dir="afresh", **flags))


def test_damaged_tokens_are_refused_and_repaired_and_a_copy_is_whole(dccl, build, vit):
    cache = build(views=0, tune_last=2, **vit)
    intact = values(cache)
    flip_a_bit(cache / "tables/tokens.zarr/c.0.0.0")
    with pytest.raises(CacheError, match=r"tokens\.zarr/c\.0\.0\.0 is missing, damaged"):
        open_cache(cache).tokens(range(54))
    repair = remedy(dccl("cache", "verify", cache, fails=True))
    assert dccl(*repair, "--json").json["shards_built"] == 1
    dccl("cache", "copy", cache, "copy")
    assert values("copy") == intact
    assert dccl("cache", "remove", "copy", "--json").json["kept"] == []


def test_ones_own_loop_reads_tokens_without_the_images(build, shapes, vit):
    data = CachedDataset(build(views=1, pixels=False, tune_last=2, **vit), device="cpu")
    network = data.backbone().network
    shutil.rmtree(shapes)
    data = CachedDataset(next(Path("caches").iterdir()), device="cpu")
    (tokens, labels), (embeddings, _) = data.tokens([50, 3]), data.embeddings([50, 3])
    with torch.no_grad():
        computed = network.forward_head(network.norm(network.blocks[-data.tune_last :](tokens)))
    torch.testing.assert_close(computed, embeddings, rtol=0, atol=0.05)
    assert labels.tolist() == [2, 0]
    assert not torch.equal(data.tokens([50, 3], 0)[0], tokens)


def test_a_cache_keeps_what_our_weights_say_of_themselves(build, tiny):
    Path("model").mkdir()
    config = {"architecture": "test_resnet", "pretrained_cfg": {"classifier": "fc"}}
    Path("model/config.json").write_text(json.dumps(config))
    weights = safetensors.torch.load_file(tiny["weights"])
    safetensors.torch.save_file(weights, "model/model.safetensors", {"dccl": "any text"})

    cache = build(views=0)
    assert "weights_metadata" not in (cache / "manifest.json").read_text()
    for file in ("model/model.safetensors", tiny["weights"]):  # the same values
        assert build(views=0, weights=file) == cache
        assert read_manifest(cache).weights_metadata == "any text"
    settings = BuildSettings(dataset="shapes", backbone="local-dir:model", image_size=32, views=0)
    assert build_cache(settings).manifest.weights_metadata == "any text"


@pytest.mark.parametrize(("views", "name"), [(0, "tokens"), (1, "tokens_0")])
def test_verify_recomputes_tokens(dccl, build, views, name):
    folder = build(views=views, tune_last=2, image_size=16)
    assert dccl("cache", "verify", folder, "--json").json["largest_anchor_error"] < 0.001

    cache = open_cache(folder)
    table, of_other_images = cache.manifest.tables[name], cache.table(name).read(range(54))[::-1]
    record = write_shard(folder, STORES["zarr"], table, 0, of_other_images)
    edit_manifest(folder, lambda body: body["shards"].update({name: [vars(record)]}))
    assert "does not hold what" in dccl("cache", "verify", folder, fails=True).err
