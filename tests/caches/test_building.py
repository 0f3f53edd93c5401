import shlex
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest

from featcache.locks import locked
from tests.caches.files import (
    SHARD,
    flip_a_bit,
    make_read_only,
    remedy,
    shard_stamps,
    stamps,
    values,
)
from tests.caches.processes import (
    Started,
    limit_file_size,
    obey_permissions,
    signal_self_at_shard,
    wait_until,
)


def the_cache():
    (folder,) = Path("caches").iterdir()
    return folder


@pytest.mark.slow
def test_both_stores_hold_the_same_values_and_train_the_same_model(build, train):
    caches = [build(format=name) for name in ("zarr", "hdf5")]
    assert values(caches[0]) == values(caches[1])
    runs = [train(cache=cache, out=f"runs/{cache.name}", steps=3).json[0] for cache in caches]
    one, other = ((Path(run["path"]) / "model.safetensors") for run in runs)
    assert one != other
    assert weights_in(one) == weights_in(other)


def weights_in(path):
    content = path.read_bytes()
    return content[8 + int.from_bytes(content[:8], "little") :]


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["zarr", "hdf5"])
def test_building_an_intact_cache_again_writes_nothing(build, format_name):
    cache = build(format=format_name)
    before = stamps(cache)
    if format_name == "hdf5":
        time.sleep(1)  # it can note the second at which a file was made
    assert build(format=format_name) == cache
    assert stamps(cache) == before


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_build_keeps_its_shards_and_goes_on(dccl, large, large_values, number, code):
    stopped = Started("cache", "build", first=partial(signal_self_at_shard, 6, number), **large)
    outcome = stopped.end()
    assert outcome.code == code
    assert "Traceback" not in outcome.err
    assert ("finished shards are kept" in outcome.err) == (number == signal.SIGINT)
    kept = shard_stamps(the_cache())

    result = dccl("cache", "build", "--json", **large).json
    assert (result["shards_reused"], result["shards_built"]) == (5, 3)
    assert kept.items() <= shard_stamps(the_cache()).items()
    assert not list(the_cache().rglob("*.partial"))
    assert values(the_cache()) == large_values


@pytest.mark.slow
def test_a_build_that_runs_out_of_room_says_so_and_goes_on_later(dccl, large, large_values):
    outcome = Started("cache", "build", first=partial(limit_file_size, 300_000), **large).end()
    assert outcome.code == 1
    assert "no disk space left" in outcome.err
    assert "Traceback" not in outcome.err
    kept = shard_stamps(the_cache())
    assert kept
    assert dccl("cache", "build", "--json", **large).json["shards_reused"] == len(kept)
    assert values(the_cache()) == large_values


@pytest.mark.slow
def test_no_pixels_frees_the_pixels_of_a_stopped_build(dccl, large):
    Started("cache", "build", first=partial(signal_self_at_shard, 3, signal.SIGKILL), **large).end()
    assert shard_stamps(the_cache() / "tables/pixels.zarr")
    result = dccl("cache", "build", "--json", pixels=False, **large).json
    assert (result["pixels"], result["shards_reused"]) == (False, 1)
    assert not stamps(the_cache() / "tables/pixels.zarr")


@pytest.mark.slow
def test_no_pixels_frees_those_that_a_finished_cache_was_being_given(dccl, build, large):
    cache = build(pixels=False, **large)
    before = stamps(cache)
    stop = partial(signal_self_at_shard, 2, signal.SIGKILL)
    Started("cache", "build", first=stop, pixels=True, **large).end()
    assert shard_stamps(cache / "tables/pixels.zarr")
    assert dccl("cache", "verify", cache, "--json", sample=0).json["sound"]
    build(pixels=False, **large)
    assert stamps(cache) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "cause"), [(Path.unlink, "cannot be read now"), (flip_a_bit, "changed after it was")]
)
def test_an_image_that_goes_or_changes_during_a_build_is_named(build, shapes, tiny, harm, cause):
    folder, image = build(), shapes / "red/bar/000.png"
    shutil.rmtree(folder)
    with locked(folder):
        started = Started("cache", "build", dataset=shapes, views=2, **tiny)
        wait_until(lambda: started.has_said("Waiting for it"))
        harm(image)
    outcome = started.end()
    assert outcome.code == 1
    assert str(image) in outcome.err
    assert cause in outcome.err
    assert not shard_stamps(folder)


def test_a_build_that_cannot_fit_is_refused_before_it_writes(dccl, shapes, tiny, monkeypatch):
    nearly_full = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    error = dccl("cache", "build", dataset=shapes, fails=True, **tiny).err
    assert " kB more" in error or " MB more" in error
    assert "1.0 kB free" in error
    assert "--no-pixels, fewer --views, fewer --probes" in error
    assert not Path("caches").exists()


@pytest.mark.slow
def test_two_builds_at_once_both_end_well_and_share_the_work(dccl, large, large_values):
    folder = Path(dccl("cache", "build", "--json", **large).json["path"])
    shutil.rmtree(folder)
    with locked(folder):  # so that both have planned before either writes
        builds = [Started("cache", "build", "--json", **large) for _ in range(2)]
        wait_until(lambda: all(build.has_said("Waiting for it") for build in builds))
    outcomes = [build.end() for build in builds]
    assert [outcome.code for outcome in outcomes] == [0, 0]
    assert sorted(outcome.json["shards_built"] for outcome in outcomes) == [0, 8]
    assert values(folder) == large_values


def test_the_command_in_the_error_repairs_only_what_is_damaged(dccl, cache, shared_cache):
    flip_a_bit(cache / SHARD)
    (cache / "index.npz").unlink()
    before = shard_stamps(cache)
    result = dccl(*remedy(dccl("cache", "verify", cache, fails=True)), "--json").json
    assert (result["shards_built"], result["shards_reused"]) == (1, 3)
    assert {name for name, _ in shard_stamps(cache).items() - before.items()} == {SHARD}
    assert values(cache) == values(shared_cache)


def test_a_build_says_how_to_repair_a_second_copy_beside_the_first(dccl, cache):
    twin = shutil.copytree(cache, Path("caches/the twin"))
    flip_a_bit(twin / SHARD)
    built = dccl(*remedy(dccl("cache", "verify", twin, fails=True)))
    (line,) = (line for line in built.err.splitlines() if "dccl cache copy" in line)
    dccl(*shlex.split(line)[1:])
    assert values(twin) == values(cache)


@pytest.mark.slow
def test_more_views_reuse_the_shards_that_exist(dccl, build, shapes, tiny):
    fewer = build()
    result = dccl("cache", "build", "--json", dataset=shapes, views=3, **tiny).json
    assert (result["shards_built"], result["shards_reused"]) == (1, 4)
    assert shard_stamps(fewer).items() < shard_stamps(result["path"]).items()
    assert values(result["path"]) == values(build(views=3, cache_dir="afresh"))


@pytest.mark.slow
def test_another_seed_shares_only_what_no_view_decides(build):
    shared = shard_stamps(build()).items() & shard_stamps(build(view_seed=1)).items()
    assert {Path(name).parent.stem for name, _ in shared} == {"pixels", "pooled"}


@pytest.mark.slow
def test_a_finished_cache_gains_pixels_and_never_loses_them(build):
    cache = build(pixels=False)
    anchors = shard_stamps(cache)
    assert "pixels" not in values(cache)
    assert build(pixels=True) == build(pixels=False) == cache
    assert "pixels" in values(cache)
    assert anchors.items() < shard_stamps(cache).items()


@pytest.mark.slow
def test_a_read_only_cache_needs_no_building_unless_it_is_damaged(build, shapes, tiny):
    cache = build()
    next(shapes.rglob("*.png")).touch()
    make_read_only(cache)

    def rebuild():
        flags = tiny | {"dataset": shapes, "views": 2}
        return Started("cache", "build", "--json", first=obey_permissions, **flags).end()

    result = rebuild().json
    assert (result["shards_built"], result["shards_reused"]) == (0, 4)

    (cache / SHARD).chmod(0o644)
    flip_a_bit(cache / SHARD)
    outcome = rebuild()
    assert outcome.code == 1
    assert f"is read-only, and needs building:\n  {SHARD}" in outcome.err
