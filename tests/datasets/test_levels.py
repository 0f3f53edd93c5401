"""Images that fill little of their type's range."""

import shlex
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from featcache.cache.format.identity import PIXELS
from featcache.cache.reader import open_cache
from featcache.datasets.images import read_canvas
from featcache.datasets.indexer import dark_images, index_dataset
from tests.datasets.miniatures import encoded, folders, listed, put

UNGROUPED = {"split": "domainbed"}  # the scans are all one picture


def ramp(low, high, dtype=np.uint16, format="TIFF"):
    values = np.linspace(low, high, 64).reshape(8, 8).astype(dtype)
    return encoded(Image.fromarray(values), format)


def scans(root, peak, format="TIFF", images=2):
    """Image 0 of each class is half as bright as image 1."""
    cells = product(("a", "b"), ("cat", "dog"), range(images))
    for low, (domain, label, number) in enumerate(cells):
        content = ramp(low, peak // (2 - number % 2), format=format)
        put(root, f"{domain}/{label}/{number}.tif", content)
    return root


@pytest.mark.parametrize("format", ["TIFF", "PNG"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_one_white_serves_the_whole_dataset(tmp_path, caplog, bits, format):
    index = index_dataset(listed(scans(tmp_path, 2**bits - 1, format)))
    assert index.decoding == ("viewer" if bits == 16 else f"viewer-{bits}bit")
    brightest = [read_canvas(tmp_path / path, 8, index.decoding).max() for path in index.paths]
    assert brightest == [127, 255] * 4
    assert "Found" not in caplog.text


def test_the_decoding_does_not_depend_on_earlier_indexes(tmp_path):
    first = index_dataset(listed(scans(tmp_path, 4095)))
    released = replace(first, decoding="viewer")
    assert index_dataset(listed(tmp_path), known=[released]).decoding == "viewer-12bit"
    put(tmp_path, "a/cat/dark.tif", ramp(0, 200))
    assert index_dataset(listed(tmp_path), known=[first]).decoding == "viewer-12bit"


@pytest.mark.slow
def test_a_cache_and_its_check_agree_on_the_decoding(dccl, tiny, tmp_path):
    root = scans(tmp_path / "scans", 4095)
    report = dccl("data", "check", root, "--json").json
    assert (report["decoding"], report["faint"], report["copies"]) == ("viewer-12bit", [], [])
    path = dccl("cache", "build", "--json", dataset=root, views=1, **tiny).json["path"]
    assert open_cache(Path(path)).table(PIXELS).read(np.arange(8)).max() == 255
    assert dccl("cache", "verify", path, "--json", device="cpu").json["sound"]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dccl", "erm"])
def test_a_dark_cache_of_the_release_is_named_and_gives_way_to_its_rebuild(
    dccl, tiny, brief, tmp_path, monkeypatch, algorithm
):
    root = scans(tmp_path / "scans", 4095, images=3)
    with monkeypatch.context() as release:
        release.setattr("featcache.datasets.indexer.fitted_decoding", lambda usual, _: usual)
        dark = dccl("cache", "build", "--json", dataset=root, views=2, **tiny).json["path"]
    flags = brief | {"steps": 1, "algorithm": algorithm, "test_domain": "a", **UNGROUPED}
    assert "come out dark" in dccl("cache", "verify", dark, sample=0).err
    assert "come out dark" in dccl("train", cache=dark, **flags).err
    said = dccl("train", "--use-cache", fails=True, **flags).err
    assert "come out dark" in said
    planned = dccl("sweep", "main", "--dry-run", "--json", **tiny, **UNGROUPED).json["caches"]
    assert str(Path(dark).absolute()) not in [cache["path"] for cache in planned]
    remedy = next(line for line in said.splitlines() if line.startswith("  dccl cache build"))
    bright = dccl(*shlex.split(remedy)[1:], "--json", views=1, device="cpu").json["path"]
    said = dccl("train", "--use-cache", **flags).err
    assert f"Training from the cache caches/{Path(bright).name}" in said
    assert "come out dark" not in said


@pytest.mark.slow
def test_a_model_of_a_dark_cache_is_scored_on_what_it_saw(dccl, tiny, brief, tmp_path, monkeypatch):
    root = scans(tmp_path / "scans", 4095, images=3)
    with monkeypatch.context() as release:
        release.setattr("featcache.datasets.indexer.fitted_decoding", lambda usual, _: usual)
        dark = dccl("cache", "build", "--json", dataset=root, views=1, **tiny).json["path"]
    flags = brief | {"steps": 1, "algorithm": "erm", "test_domain": "a", **UNGROUPED}
    dccl("train", cache=dark, **flags)
    (run,) = Path("runs").glob("scans-*")
    dccl("evaluate", run, predictions="cached.csv")
    assert "come out dark" in dccl("evaluate", run, dataset=root, predictions="files.csv").err
    assert Path("files.csv").read_text() == Path("cached.csv").read_text()
    said = dccl("predict", run, root / "a/cat").err
    assert said.count("using little of the range") == 1
    assert "1.tif" in said
    bright = dccl("cache", "build", "--json", dataset=root, views=1, **tiny).json["path"]
    dccl("evaluate", run, cache=bright, predictions="bright.csv")
    assert Path("bright.csv").read_text() == Path("cached.csv").read_text()


@pytest.mark.slow
def test_a_cache_is_not_refused_as_dark_on_a_sample(dccl, tiny, tmp_path):
    root = scans(tmp_path / "scans", 4095, images=9)
    put(root, "a/cat/1.tif", ramp(0, 2**16 - 1))
    path = dccl("cache", "build", "--json", dataset=root, views=0, **tiny).json["path"]
    assert dark_images(open_cache(path).index)
    assert dccl("probe", "--json", test_domain="a").json[0]["cache"]["path"] == path


def test_dim_images_beside_ones_of_the_whole_range_make_no_dark_cache(tmp_path):
    put(scans(tmp_path, 2**16 - 1), "a/cat/0.tif", ramp(0, 4095))
    assert dark_images(index_dataset(listed(tmp_path))) == []


FLAWED = {
    "flat": [
        encoded(Image.new("RGB", (9, 9), "red"), "JPEG"),
        encoded(Image.new("RGBA", (9, 9))),
        ramp(np.nan, np.nan, np.float32),
    ],
    "faint": [
        ramp(0, 3, np.uint8),
        ramp(0, 0.01, np.float32),
        ramp(29_000, 30_000),
        ramp(0, 4095),  # beside the last, which needs all 16 bits
    ],
    "negative": [ramp(-1, 1, np.float32)],
}


def test_what_no_rule_can_show_is_named(dccl, tmp_path, caplog):
    root = folders(tmp_path / "pets")
    paths = {flaw: [] for flaw in FLAWED}
    for flaw, contents in FLAWED.items():
        for number, content in enumerate(contents):
            paths[flaw].append(f"field/cat/{flaw}{number}.tif")
            put(root, paths[flaw][-1], content)
    index_dataset(listed(root))
    assert all(f": {', '.join(group)}. " in caplog.text for group in paths.values())
    report = dccl("data", "check", root, "--json").json
    assert {flaw: report[flaw] for flaw in FLAWED} == paths


def test_detail_that_shrinking_hides_is_no_flaw(tmp_path, caplog):
    stars = Image.new("L", (64, 64))
    stars.putpixel((20, 20), 255)
    put(folders(tmp_path), "field/cat/stars.jpg", encoded(stars, "JPEG", quality=95))
    index_dataset(listed(tmp_path))
    assert not caplog.text
