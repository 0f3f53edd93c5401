"""`--views 0`: the plain image's embedding alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from featcache import CachedDataset, CacheError
from featcache.cache.reader import open_cache
from featcache.cache.request import CacheRequest
from featcache.cache.select import select_cache
from tests.caches.files import remedy, values


def for_a_probe(**fields):
    return CacheRequest(data_dir=Path("data"), cache_dir=Path("caches"), views=0, **fields)


@pytest.mark.parametrize(("backbone", "store"), [("test_resnet", "zarr"), ("test_vit", "hdf5")])
def test_it_holds_an_ordinary_caches_embeddings_and_nothing_else(
    build, random_weights, backbone, store
):
    flags = {"backbone": backbone, "weights": random_weights(backbone), "format": store}
    alone, ordinary = (open_cache(build(views=views, **flags)) for views in (0, 1))
    assert list(alone.manifest.tables) == ["embeddings"]
    assert (alone.identity.format_version, ordinary.identity.format_version) == (2, 1)
    np.testing.assert_allclose(*(one.embeddings(range(54)) for one in (alone, ordinary)), 2e-3)


def test_how_views_would_be_drawn_makes_no_other_cache(build):
    cache = build(views=0)
    assert build(views=0, augment="standard", flip=False, probes=7, view_seed=3) == cache
    assert build(views=0, pixels=True) == cache
    assert list(values(cache)) == ["pixels", "embeddings"]


def test_it_is_estimated_listed_verified_copied_and_repaired(dccl, build, shapes, tiny):
    estimate = dccl("cache", "build", "--dry-run", "--json", dataset=shapes, views=0, **tiny).json
    assert (estimate["frozen_passes"], estimate["pixels"]) == (54, False)
    cache = build(views=0)
    assert "no views" in dccl("cache", "list").out
    assert dccl("cache", "info", cache, "--json").json["views"] == 0
    verdict = dccl("cache", "verify", cache, "--json").json
    assert verdict["anchors_recomputed"] == 32
    assert verdict["largest_anchor_error"] < 1e-3
    dccl("cache", "copy", cache, "copy")
    (cache / "tables/embeddings.zarr/c.0.0").unlink()
    dccl(*remedy(dccl("cache", "verify", cache, fails=True)))
    assert values(cache) == values("copy")


@pytest.mark.slow
def test_a_run_neither_takes_it_for_anchors_nor_is_confused_by_it(dccl, build, train):
    alone = build(views=0, image_size=16)
    assert "--views 0, so it holds no anchors" in train(cache=alone, fails=True).err
    assert "only by --cache" in train(use_cache=True, algorithm="erm", fails=True).err
    ordinary = build()
    for algorithm in ("dccl", "erm"):
        assert train(use_cache=True, algorithm=algorithm).json[0]["cache"]["path"] == str(ordinary)
    assert train(cache=alone, algorithm="erm").json[0]["image_size"] == 16


def test_any_cache_serves_a_probe_and_the_remedy_asks_for_no_views(build):
    with pytest.raises(CacheError, match=r"--dataset NAME_OR_FOLDER --views 0$"):
        select_cache(for_a_probe())
    ordinary = build()
    assert select_cache(for_a_probe()).path == ordinary
    alone = build(views=0, image_size=16)
    assert select_cache(for_a_probe(image_size=16)).path == alone


@pytest.mark.parametrize("folder", ["shapes", "shapes/red"])
def test_one_domain_is_cached_chosen_and_found_stale(dccl, build, shapes, folder):
    for domain in ("blue", "green"):
        shutil.rmtree(shapes / domain)
    cache = build(dataset=folder, views=0)
    assert select_cache(for_a_probe(dataset=folder)).manifest.domains == {"red": 18}
    assert dccl("cache", "verify", cache, "--json", dataset=folder).json["source"] == "unchanged"
    (shapes / "red/bar/000.png").unlink()
    with pytest.raises(CacheError, match=r"removed: (red/)?bar/000\.png"):
        select_cache(for_a_probe())


def test_ones_own_loop_reads_its_embeddings_even_without_the_images(build, shapes):
    cache = build(views=0)
    data = CachedDataset(cache, device="cpu")
    (embeddings, labels), (images, same_labels) = data.embeddings([50, 3]), data.plain([50, 3])
    with torch.no_grad():
        expected = data.backbone()(images).embedding
    torch.testing.assert_close(embeddings, expected, rtol=2e-3, atol=1e-3)
    assert labels.tolist() == same_labels.tolist() == [2, 0]
    with pytest.raises(CacheError, match="--views 0"):
        data.batch([0])
    shutil.rmtree(shapes)
    assert torch.equal(CachedDataset(cache, device="cpu").embeddings([50, 3])[0], embeddings)
