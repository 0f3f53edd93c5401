"""The released format: caches of each version, and the page that describes them."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from featcache.cache.build.plan import stored_views
from featcache.cache.format.identity import plan_tables
from featcache.cache.format.manifest import encode_manifest, parse_manifest
from featcache.cache.reader import open_cache
from featcache.hashing import digest
from featcache.sketch import projection
from featcache.stores import STORES
from tests.caches.files import values

SAMPLES = Path(__file__).parent / "samples"
PAGE = Path(__file__).parents[2] / "docs" / "cache-format.md"
OTHER_LIBRARY = {"zarr": "import h5py", "hdf5": "import zarr"}
TABLE_HASHES = {
    "pixels": "e2d87c1bc6e5bc27",
    "pooled": "105fab250dbef5d3",
    "sketches_0": "b9401eb9f2223dea",
    "sketches_1": "5a65ec6f07ffab70",
}


@pytest.mark.parametrize("format_name", STORES)
def test_a_version_1_cache_opens_whole(format_name):
    cache = open_cache(SAMPLES / f"v1-{format_name}")
    assert not list(cache.wrong_checksums())
    assert cache.identity.hash.startswith("7a6e939f6f291136")
    hashes = {
        name: hashlib.sha256(one).hexdigest()[:16] for name, one in values(cache.path).items()
    }
    assert hashes == TABLE_HASHES
    assert cache.sketches([8], 1)[0, 0].tolist() == [0.415771484375, 0.11346435546875]
    assert cache.embeddings([0, 8]).shape == (2, 96)
    assert (cache.index.paths[8], cache.index.labels[8]) == ("red/post/000.png", 2)
    assert cache.index.fingerprint == cache.identity.images
    assert cache.views[1, 8]["box"].tolist() == [2, 2, 15, 15]


@pytest.mark.parametrize(
    ("sample", "identity", "tables"),
    [
        ("v2-embeddings", "4f0470078850fb79", "d8bf63f7e979d7de"),
        ("v2-no-flip", "4b0cf4bb14718301", "63d276e58f7e8b18"),
        ("v2-embeddings-hdf5", "7620116d8508e1c5", "14c2c274e74d0c2e"),
        ("v2-no-flip-hdf5", "5fa1eab1feaf5838", "447df1678355e8b7"),
    ],
)
def test_a_version_2_cache_opens_whole_and_is_planned_alike_today(sample, identity, tables):
    cache = open_cache(SAMPLES / sample)
    assert not list(cache.wrong_checksums())
    assert (cache.identity.format_version, cache.identity.hash[:16]) == (2, identity)
    assert hashlib.sha256(b"".join(values(cache.path).values())).hexdigest()[:16] == tables
    assert cache.embeddings([0, 8]).shape == (2, 96)
    views = stored_views(cache.index, cache.identity)
    assert not cache.views["flip"].any()
    planned = plan_tables(cache.identity, cache.manifest.shapes, views, pixels=False)
    assert planned == cache.manifest.tables


@pytest.mark.parametrize(
    ("sample", "identity", "tables"),
    [
        ("v3-tokens", "83dc3e86beb27ec7", "933a4aebba0ca9a0"),
        ("v3-tokens-hdf5", "7d00c52ef4474bd3", "ce04cc3e110f5a9e"),
    ],
)
def test_a_version_3_cache_opens_whole_and_is_planned_alike_today(sample, identity, tables):
    cache = open_cache(SAMPLES / sample)
    assert not list(cache.wrong_checksums())
    assert (cache.identity.format_version, cache.identity.hash[:16]) == (3, identity)
    assert hashlib.sha256(b"".join(values(cache.path).values())).hexdigest()[:16] == tables
    assert [part.shape for part in cache.tokens([0, 8])] == [(2, 4, 48), (2, 4)]
    views = stored_views(cache.index, cache.identity)
    planned = plan_tables(cache.identity, cache.manifest.shapes, views, pixels=False)
    assert planned == cache.manifest.tables


def test_a_build_today_draws_version_1s_views_and_keys():
    cache = open_cache(SAMPLES / "v1-zarr")
    views = stored_views(cache.index, cache.identity)
    assert views.tobytes() == cache.views.tobytes()
    tables = plan_tables(cache.identity, cache.manifest.shapes, views, pixels=True)
    assert tables == cache.manifest.tables


@pytest.mark.slow
@pytest.mark.parametrize("format_name", STORES)
def test_the_format_page_reads_a_cache_without_this_project(build, large, format_name):
    cache = open_cache(build(format=format_name, tune_last=2, **large))
    page = {"cache": cache.path}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if OTHER_LIBRARY[format_name] not in block:
            exec(block, page)

    pooled = cache.table("pooled").read(range(len(cache)))
    assert np.array_equal(page["first_rows"], pooled[:4])
    np.testing.assert_allclose(page["channel_means"], pooled.mean(0, "float32"), rtol=1e-4)
    assert page["identity_hash"] == cache.identity.hash
    assert page["paths"] == cache.index.paths
    assert np.array_equal(page["labels"], cache.index.labels)
    assert np.array_equal(page["views"], cache.views)
    if format_name == "zarr":
        tokens, scales = cache.tokens(range(4))
        assert np.array_equal(page["first_tokens"], tokens * scales[..., None])

    for seed in (0, 2**32 - 1, page["views"]["sketch_seed"][1, 5]):
        own = projection(torch.tensor([int(seed)]), 4, 49, 32)[0].T
        np.testing.assert_allclose(page["projection"](seed, 4, 49, 32), own, atol=1e-7)

    shard = cache.path / STORES[format_name].shard_name(cache.manifest.tables["pooled"], 1)
    page["check_shard"](shard, "pooled", 1, pooled[256:])
    with pytest.raises(AssertionError):
        page["check_shard"](shard, "pooled", 1, pooled[256:][::-1])


def test_a_caches_hash_follows_its_own_version_and_not_the_codes():
    """Runs are named by that hash, so a later format must not rename them."""
    old = open_cache(SAMPLES / "v1-zarr").manifest
    body = json.loads(encode_manifest(old))
    assert body == json.loads((SAMPLES / "v1-zarr" / "manifest.json").read_text())
    assert old.identity.hash == digest([1, body["identity"]])
    unflipped = dataclasses.replace(old, identity=dataclasses.replace(old.identity, flip=False))
    read = parse_manifest(encode_manifest(unflipped), "here")
    assert read.identity.hash == digest([2, body["identity"] | {"flip": False}])
