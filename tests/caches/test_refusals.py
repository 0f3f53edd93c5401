"""What `dccl train` will not take, what it will, and which cache it chooses."""

import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from featcache import CachedDataset, CacheError
from tests.caches.files import SHARD, edit_manifest, flip_a_bit, make_read_only, remedy, stamps
from tests.caches.processes import Started, obey_permissions


@pytest.fixture(params=["named", "found"])
def refusal(request, train):
    """The outcome of training from a cache, by --cache or by --use-cache."""

    def run(cache, **flags):
        choice = {"cache": cache} if request.param == "named" else {"use_cache": True}
        outcome = train(fails=True, **choice, **flags)
        assert not list(Path("runs").rglob("result.json"))
        return outcome

    return run


@pytest.mark.slow
def test_an_unfinished_cache_is_refused_with_the_command_that_finishes_it(dccl, cache, refusal):
    edit_manifest(cache, lambda body: body.update(shards={}))
    outcome = refusal(cache)
    assert "is unfinished" in outcome.err
    assert dccl(*remedy(outcome), "--json").json["finished"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "harm"),
    [
        (SHARD, flip_a_bit),
        (SHARD, Path.unlink),
        (SHARD, lambda path: os.truncate(path, 5000)),
        (SHARD, lambda path: shutil.copy(str(path).replace("sketches_1", "sketches_0"), path)),
        ("views.npy", flip_a_bit),
        ("index.npz", flip_a_bit),
        ("manifest.json", flip_a_bit),
        ("manifest.json", Path.unlink),
    ],
)
def test_a_damaged_cache_is_refused_by_the_name_of_the_file(cache, refusal, name, harm):
    harm(cache / name)
    error = refusal(cache).err
    assert f"is damaged:\n  {name} " in error
    assert "dccl cache build" in error


def test_a_newer_format_is_refused(cache, refusal):
    edit_manifest(cache, lambda body: body.update(format_version=4))
    error = refusal(cache).err
    assert "format version 4" in error
    assert "Upgrade dccl" in error


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"image_size": 48}, "made with --image-size 32, not 48"),
        ({"backbone": "resnet18"}, "made with --backbone test_resnet, not resnet18"),
        ({"algorithm": "miro"}, "made with --augment aggressive, not standard"),
        ({"dataset": "PACS"}, "it is of shapes"),
    ],
)
def test_other_settings_are_refused(cache, refusal, flags, cause):
    outcome = refusal(cache, **flags)
    assert cause in outcome.err
    assert remedy(outcome)[:2] == ["cache", "build"]


def test_other_weights_are_refused(cache, refusal, random_weights):
    other = random_weights("test_resnet", seed=1)
    assert f"made with other weights than {other}" in refusal(cache, weights=other).err


@pytest.mark.slow
def test_weights_that_changed_or_went_since_the_build_are_refused(
    build, train, tiny, random_weights
):
    weights = Path(shutil.copy(tiny["weights"], "own.safetensors"))
    cache = build(weights=weights)
    shutil.copy(random_weights("test_resnet", seed=1), weights)
    assert "was made with other weights" in train(cache=cache, fails=True).err
    weights.unlink()
    assert "new place with --weights" in train(cache=cache, fails=True).err


CHANGES = {
    "changed: red/bar/000.png": lambda red: shutil.copy(red / "bar/001.png", red / "bar/000.png"),
    "added: red/bar/new.png": lambda red: shutil.copy(red / "bar/001.png", red / "bar/new.png"),
    "removed: red/bar/000.png": lambda red: (red / "bar/000.png").unlink(),
    "added: red/disc/x.png": lambda red: (red / "bar/000.png").rename(red / "disc/x.png"),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_stale_cache_is_refused_with_what_changed(build, shapes, refusal, change):
    cache = build()
    CHANGES[change](shapes / "red")
    error = refusal(cache).err
    assert "is stale" in error
    assert change in error


@pytest.mark.slow
def test_the_remedy_for_a_stale_cache_works(dccl, build, train, shapes):
    build()
    (shapes / "red/bar/000.png").unlink()
    dccl(*remedy(train(use_cache=True, fails=True)))
    assert train(use_cache=True).json[0]["images"] == 53


def test_without_pixels_a_change_after_the_start_is_noticed(build, shapes):
    data = CachedDataset(build(pixels=False), device="cpu")
    image = shapes / "blue/bar/000.png"
    status = image.stat()
    flip_a_bit(image)
    os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(CacheError, match=f"is stale: {image} has changed"):
        data.batch([0])


@pytest.mark.slow
def test_a_touched_dataset_is_not_stale(build, train, shapes):
    build()
    for image in shapes.rglob("*.png"):
        os.utime(image, (1, 1))
    assert train(use_cache=True).json[0]["anchors"] == "cache"


@pytest.mark.slow
def test_a_moved_dataset_is_read_from_its_new_place(build, train, shapes):
    cache = build(pixels=False)
    moved = shapes.rename("renamed")
    assert "Name their place with --dataset" in train(cache=cache, fails=True).err
    assert train(use_cache=True, dataset=moved).json[0]["anchors"] == "cache"
    assert build(dataset=moved, pixels=False) == cache


@pytest.mark.slow
def test_of_caches_that_fit_the_one_with_most_views_wins(build, train):
    caches = {views: build(views=views) for views in (1, 3, 2)}
    outcome = train(use_cache=True)
    assert outcome.json[0]["cache"]["views"] == 3
    assert f"These caches fit too:\n  {caches[2]}" in outcome.err


@pytest.mark.slow
def test_caches_that_differ_in_more_than_views_are_not_chosen_between(build, train):
    build()
    build(image_size=16)
    assert "Several caches fit" in train(use_cache=True, fails=True).err
    assert train(use_cache=True, image_size=16).json[0]["image_size"] == 16


@pytest.mark.slow
def test_eight_processes_train_from_one_read_only_cache_whose_source_is_gone(
    build, train, shapes, brief
):
    cache = build(format="hdf5")  # both share one reader, and only HDF5's library could take locks
    flags = brief | {"cache": cache, "test_domain": "red", "steps": 2, "batch_size": 2}
    alone = [train(seed=seed, out="alone", **flags).json[0] for seed in range(8)]
    shutil.rmtree(shapes)
    make_read_only(cache)
    before = stamps(cache)

    runs = [
        Started("train", "--json", first=obey_permissions, seed=seed, **flags) for seed in range(8)
    ]
    outcomes = [run.end() for run in runs]
    assert [outcome.code for outcome in outcomes] == [0] * 8, outcomes
    together = [weights_of(outcome.json[0]) for outcome in outcomes]
    assert together == list(map(weights_of, alone))
    assert together[0] != together[1]
    assert stamps(cache) == before


def weights_of(result):
    tensors = load_file(Path(result["path"]) / "model.safetensors")
    return {name: hash(tensor.tobytes()) for name, tensor in tensors.items()}
