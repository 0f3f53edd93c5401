"""`dccl cache list`, `info`, `verify` and `remove`."""

import dataclasses
import os
import shutil
from pathlib import Path

import pytest

from featcache.cache.format.manifest import write_manifest
from featcache.cache.reader import open_cache
from featcache.locks import locked
from featcache.stores import STORES
from featcache.stores.shards import write_shard
from tests.caches.files import SHARD, edit_manifest, flip_a_bit, stamps, values


def test_info_describes_a_cache(dccl, cache):
    info = dccl("cache", "info", cache, "--json").json
    assert info["domains"] == {"blue": 18, "green": 18, "red": 18}
    assert info["classes"] == ["bar", "disc", "post"]
    assert (info["path"], info["images"], info["views"], info["probes"]) == (str(cache), 54, 2, 3)
    files = set(stamps(cache)) - {"manifest.json"}
    assert info["bytes"] == sum((cache / name).stat().st_size for name in files)
    assert "blue (18), green (18), red (18)" in dccl("cache", "info", cache).out
    assert "is no cache" in dccl("cache", "info", "caches", fails=True).err


def test_list_shows_intact_unfinished_and_damaged_caches_and_nothing_else(dccl, cache):
    assert "There is no cache in nowhere" in dccl("cache", "list", cache_dir="nowhere").out
    edit_manifest(shutil.copytree(cache, Path("caches/[red]half")), lambda x: x.update(shards={}))
    flip_a_bit(shutil.copytree(cache, Path("caches/broken")) / "manifest.json")
    Path("caches/website").mkdir()
    Path("caches/website/manifest.json").write_text('{"format_version": 2}')
    Path("caches/notes.txt").write_text("")

    half, broken, intact = dccl("cache", "list", "--json").json
    assert (half["finished"], intact["finished"], intact["path"]) == (False, True, str(cache))
    assert "caches/broken is damaged" in broken["error"]
    shown = dccl("cache", "list")
    assert all(word in shown.out for word in (cache.name, "[red]half", "unfinished"))
    assert "caches/broken is damaged" in shown.err


def test_verify_passes_an_intact_cache(dccl, cache):
    report = dccl("cache", "verify", cache, "--json", device="cpu").json
    assert (report["sound"], report["source"], report["files"]) == (True, "unchanged", 10)
    assert report["anchors_recomputed"] == 32
    assert report["largest_anchor_error"] < 1e-3
    assert "3 recomputed anchors agree" in dccl("cache", "verify", cache, sample=3).out


def test_verify_names_every_damaged_file(dccl, cache):
    harmed = ["tables/pooled.zarr/zarr.json", "tables/pixels.zarr/c.0.0.0.0", SHARD]
    for name in harmed:
        flip_a_bit(cache / name)
    report = dccl("cache", "verify", cache, "--json", fails=True).json
    assert not report["sound"]
    assert [line.split()[0] for line in report["damaged"]] == harmed


def store_as_view_1(cache, sketches):
    manifest = open_cache(cache).manifest
    record = write_shard(cache, STORES["zarr"], manifest.tables["sketches_1"], 0, sketches)
    shards = manifest.shards | {"sketches_1": [record]}
    write_manifest(cache, dataclasses.replace(manifest, shards=shards))


def test_verify_finds_wrong_anchors_under_right_checksums(dccl, cache, train):
    store_as_view_1(cache, open_cache(cache).sketches(range(54), 0))
    assert dccl("cache", "verify", cache, "--json", sample=0).json["sound"]
    assert "does not hold what test_resnet" in dccl("cache", "verify", cache, fails=True).err
    assert "does not hold what test_resnet" in train(cache=cache, fails=True).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "probes", "error", "is_intact"),
    [
        ("bf16", 3, 0.15, True),
        ("bf16", 3, 0.4, False),
        ("bf16", 0, 0.2, False),
        ("fp32", 3, 0.1, False),
    ],
)
def test_verify_allows_for_the_rounding_of_a_deep_network_and_no_more(
    dccl, build, precision, probes, error, is_intact
):
    cache = build(precision=precision, probes=probes)
    store_as_view_1(cache, open_cache(cache).sketches(range(54), 1) * (1 + error))
    report = dccl("cache", "verify", cache, "--json", sample=2, fails=not is_intact).json
    assert is_intact or "does not hold what test_resnet" in report["error"]


def test_verify_checks_the_weights_given(dccl, cache, random_weights):
    other = random_weights("test_resnet", seed=1)
    assert "other weights" in dccl("cache", "verify", cache, weights=other, fails=True).err


def test_verify_rehashes_the_source_wherever_it_is(dccl, build, shapes):
    cache = build(pixels=False)
    moved = shapes.rename("moved")
    report = dccl("cache", "verify", cache, "--json").json
    assert (report["source"], report["anchors_recomputed"]) == ("gone", 0)
    report = dccl("cache", "verify", cache, "--json", dataset=moved).json
    assert (report["source"], report["anchors_recomputed"]) == ("unchanged", 32)

    image = moved / "red/bar/000.png"
    status = image.stat()
    flip_a_bit(image)
    os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))
    outcome = dccl("cache", "verify", cache, "--json", dataset=moved, fails=True)
    assert outcome.json["changes"] == ["changed: red/bar/000.png"]
    assert "is stale" in outcome.err


def test_remove_keeps_the_pixels_that_another_cache_uses(dccl, build):
    removed, other = build(), build(view_seed=1)
    before = values(other)
    removal = dccl("cache", "remove", removed, "--json").json
    assert not removed.exists()
    assert removal["bytes_shared"] > len(before["pixels"])
    assert values(other) == before
    assert dccl("cache", "remove", other, "--json").json["bytes_shared"] == 0


def test_remove_takes_a_damaged_hdf5_cache_and_a_barely_begun_one(dccl, build):
    damaged, begun = build(format="hdf5"), Path("caches/begun")
    begun.mkdir()
    shutil.move(damaged / "manifest.json", begun)
    (begun / f".index.npz.{'0' * 32}.partial").touch()
    for folder in (damaged, begun):
        assert "Removed" in dccl("cache", "remove", folder).out
    assert not list(Path("caches").iterdir())


def test_remove_leaves_files_that_are_not_the_caches(dccl, cache, shapes):
    own = [".draft.partial", "notes.txt", "tables/mine.h5", "tables/pooled.zarr/plot.png"]
    for name in own:
        (cache / name).write_text("mine")
    outside = shutil.copytree(cache / "tables/pixels.zarr", Path("outside").absolute())
    (cache / "tables/sketches_9.zarr").symlink_to(outside)
    before = stamps(outside)
    assert dccl("cache", "remove", cache, "--json").json["kept"] == own
    assert sorted(stamps(cache)) == own
    assert stamps(outside) == before


@pytest.mark.parametrize("names", [[], ["manifest.json"], ["index.npz", "views.npy"]])
def test_remove_refuses_what_is_no_cache(dccl, names):
    folder = Path("mine")
    folder.mkdir()
    for name in names:
        (folder / name).write_text("{}")
    assert "is no cache" in dccl("cache", "remove", folder, fails=True).err
    assert sorted(path.name for path in folder.iterdir()) == names


def test_remove_refuses_a_cache_being_built_and_a_link(dccl, cache):
    before = stamps(cache)
    with locked(cache):
        assert "Another process is building" in dccl("cache", "remove", cache, fails=True).err
    Path("link").symlink_to(cache)
    assert "is a link" in dccl("cache", "remove", "link", fails=True).err
    assert stamps(cache) == before
