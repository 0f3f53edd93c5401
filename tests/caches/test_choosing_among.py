"""Choosing among caches with and without tokens, and among those of a dataset that changed."""

import logging
import os
import shutil
from pathlib import Path

import pytest

from featcache import CacheError
from featcache.cache.request import CacheRequest, imposed
from featcache.cache.select import SeveralCachesError, select_cache

PROBE = {"views": 0}
ONE_VIEW = {"unsaid": ("augment", "flip", "tune_last")}
ANCHORS = ONE_VIEW | {"augment": "aggressive", "flip": True}


def chosen(run, **fields):
    request = CacheRequest(data_dir=Path("data"), cache_dir=Path("caches"), **run | fields)
    return select_cache(request)


@pytest.fixture
def build(build):
    return lambda **flags: build(**{"image_size": 16, "views": 1} | flags)


def test_tokens_without_views_serve_a_method_of_one_view(build):
    cache = build(views=0, tune_last=2)
    assert imposed(chosen(ONE_VIEW).identity, ONE_VIEW["unsaid"]) == {"tune_last": 2}
    assert chosen({}, tune_last=2).path == chosen(PROBE).path == cache
    with pytest.raises(CacheError, match=r"(?s)or with --tune-last 2.* --tune-last 1$"):
        chosen({}, tune_last=1)
    with pytest.raises(CacheError, match="holds no anchors"):
        chosen(ANCHORS)


def test_tokens_win_when_asked_for_and_change_no_run_that_had_a_cache(build):
    ordinary, two = build(), build(views=2, tune_last=2)
    for run in (ONE_VIEW, ANCHORS):
        assert chosen(run).path == chosen(run, tune_last=1).path == ordinary
        assert chosen(run, tune_last=2).path == two
    assert chosen(PROBE).path == ordinary


@pytest.mark.slow
def test_among_tokens_more_views_win_and_two_cuts_are_not_chosen_between(build):
    build(views=0, tune_last=2)
    with_views = build(tune_last=2)
    assert chosen(ONE_VIEW).path == with_views
    one = build(tune_last=1, flip=False)
    with pytest.raises(SeveralCachesError, match="--backbone or --tune-last"):
        chosen({"unsaid": ("tune_last",)})
    assert chosen(ONE_VIEW, tune_last=1).path == one
    assert chosen(PROBE, unsaid=ONE_VIEW["unsaid"]).path in (one, with_views)


def test_tokens_of_another_network_change_nothing_for_one_that_is_named(build, random_weights):
    ordinary = build()
    tokens = build(backbone="test_vit", weights=random_weights("test_vit"), tune_last=2)
    for run in (ONE_VIEW, ANCHORS):
        assert chosen(run, backbone="test_resnet").path == ordinary
        assert chosen(run, backbone="test_resnet", tune_last=2).path == ordinary
        assert chosen(run, tune_last=2).path == tokens
        with pytest.raises(SeveralCachesError):
            chosen(run)


@pytest.mark.parametrize("change", ["add", "remove"])
def test_the_dataset_as_it_was_last_seen_wins(build, shapes, caplog, change):
    earlier = build()
    if change == "add":
        shutil.copy(shapes / "red/bar/000.png", shapes / "red/bar/new.png")
    else:
        (shapes / "blue/bar/000.png").unlink()
    later = build()
    if change == "add":
        os.utime(earlier / "manifest.json")  # as if it had been copied last
    for is_gone in (False, True):
        if is_gone:
            shutil.rmtree(shapes)
        with caplog.at_level(logging.INFO, "featcache"):
            caplog.clear()
            for run in (PROBE, ANCHORS):
                assert chosen(run).path == chosen(run, dataset="shapes").path == later
        assert ("Taking the newest" in caplog.text) == is_gone


def test_a_moved_dataset_is_followed_and_another_of_its_name_is_not(build, shapes):
    build(views=0)
    Path("elsewhere").mkdir()
    moved = shapes.rename("elsewhere/shapes")
    (moved / "blue/bar/000.png").unlink()
    later = build(views=0, dataset=moved)
    assert chosen(PROBE).path == later

    for image in moved.rglob("*.png"):
        image.write_bytes(image.read_bytes() + b"other")
    shutil.rmtree(later)
    build(views=0, dataset=moved)
    with pytest.raises(SeveralCachesError):
        chosen(PROBE)


@pytest.mark.slow
def test_a_probe_and_a_run_take_the_newest_tokens_without_the_images(dccl, build, train, shapes):
    build(views=0, tune_last=1)
    shutil.copy(shapes / "red/bar/000.png", shapes / "red/bar/new.png")
    later = build(views=0, tune_last=1)
    shutil.rmtree(shapes)
    for outcome in (dccl("probe", "--json", test_domain="red"), train(use_cache=True)):
        assert outcome.json[0]["cache"]["path"] == str(later)
        assert "Taking the newest" in outcome.err
    assert outcome.json[0]["recipe"]["tune_last"] == 1
