"""Files that change places and keep their sizes and times."""

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from featcache.cache.reader import open_cache
from featcache.datasets import stamps
from featcache.datasets.indexer import changes, index_dataset
from tests.caches.files import remedy, values
from tests.datasets.miniatures import listed

CHANGED = ["changed: red/bar/000.bmp", "changed: red/disc/000.bmp"]


@pytest.fixture
def bitmaps(shapes):
    for png in list(shapes.rglob("*.png")):
        with Image.open(png) as image:
            image.resize((16, 16)).save(png.with_suffix(".bmp"))
        os.utime(png.with_suffix(".bmp"), (1, 1))
        png.unlink()
    return shapes


def swap(root, first="red/bar/000.bmp", second="red/disc/000.bmp"):
    time.sleep(0.02)  # a tick of the file system's clock
    (root / first).rename("aside")
    (root / second).rename(root / first)
    Path("aside").rename(root / second)


@pytest.mark.slow
def test_a_run_refuses_the_cache_and_the_next_build_is_one_from_scratch(
    dccl, build, train, bitmaps
):
    old = build()
    swap(bitmaps)
    refused = train(use_cache=True, fails=True)
    assert all(line in refused.err for line in CHANGED)
    rebuilt = dccl(*remedy(refused), "--json", device="cpu").json
    assert (rebuilt["images_computed"], rebuilt["stale_caches"]) == (2, [str(old.resolve())])
    assert values(rebuilt["path"]) == values(build(cache_dir="scratch")) != values(old)


def test_a_build_needs_no_hint_from_stat(build, bitmaps, monkeypatch):
    old = build(views=0)
    swap(bitmaps)
    monkeypatch.setattr(stamps, "_MOST_FILES", 0)
    assert build(views=0) != old


def test_a_run_without_a_cache_takes_no_old_hashes_from_one(build, train, bitmaps, tiny):
    old = open_cache(build(views=0))
    swap(bitmaps)
    run = train(dataset=bitmaps, algorithm="erm", **tiny).json[0]
    assert run["images_hash"] == index_dataset(listed(bitmaps)).fingerprint != old.identity.images


@pytest.mark.parametrize("history", ["in place", "copied", "released", "chmod"])
def test_few_files_are_hashed_and_the_swapped_ones_are_among_them(bitmaps, monkeypatch, history):
    monkeypatch.setattr(stamps, "_MOST_FILES", 2)
    index, root = index_dataset(listed(bitmaps)), bitmaps
    if history == "copied":
        root = shutil.copytree(bitmaps, bitmaps.with_name("copy"))
    elif history == "released":
        index = replace(index, stamps=None)
    assert changes(index, listed(root)) == []
    assert np.sum(stamps.suspects(index, root)) == (2 if history in ("copied", "released") else 0)

    swap(root)
    if history == "chmod":
        time.sleep(0.02)
        for path in root.glob("blue/*/*"):
            path.chmod(0o444)
    assert changes(index, listed(root)) == CHANGED


def test_two_class_folders_that_swap_names_are_noticed(bitmaps):
    index = index_dataset(listed(bitmaps))
    swap(bitmaps, "red/bar", "red/disc")
    assert len(changes(index, listed(bitmaps))) == 12
