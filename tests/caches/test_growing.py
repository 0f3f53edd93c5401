"""A build after the images have changed copies what it can, and equals a build from nothing."""

import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featcache.cache.build.builder import build_cache
from featcache.cache.format import identity
from featcache.settings import BuildSettings
from tests.caches.files import SHARD, flip_a_bit, values
from tests.pictures import CLASSES, picture, write_dataset


def paint(path, seed=0):
    picture("disc", (200, 200, 0), np.random.default_rng(seed)).save(path)


@pytest.fixture
def grow(dccl, shapes, tiny):
    flags = tiny | {"dataset": shapes, "views": 2, "image_size": 16}
    return lambda **changes: dccl("cache", "build", "--json", **flags | changes).json


def assert_is_as_from_nothing(grown, grow, **flags):
    afresh = grow(cache_dir="afresh", **flags)
    assert afresh["images_computed"] == afresh["images"]
    assert (grown["identity"], values(grown["path"])) == (
        afresh["identity"],
        values(afresh["path"]),
    )


EDITS = st.lists(
    st.tuples(st.sampled_from(["add", "remove", "relabel", "repaint", "copy"]), st.integers(0, 99)),
    min_size=1,
    max_size=6,
)


@pytest.mark.slow
@settings(max_examples=6)
@given(edits=EDITS, views=st.sampled_from([0, 2]), store=st.sampled_from(["zarr", "hdf5"]))
def test_whatever_changes_the_values_are_those_of_a_build_from_nothing(tiny, edits, views, store):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(identity, "SHARD_ROWS", 10)  # so that rows move between shards
        root = write_dataset(Path(name) / "shapes", per_class=2)
        flags = tiny | {"dataset": root, "views": views, "image_size": 16, "format": store}

        def build(folder):
            return build_cache(BuildSettings(cache_dir=Path(name) / folder, **flags))

        def keys():  # what a row follows from
            return [(views and path, path.read_bytes()) for path in root.rglob("*.png")]

        build("caches")
        before = keys()
        for number, (edit, draw) in enumerate(edits):
            images = sorted(root.rglob("*.png"))
            image = images[draw % len(images)]
            elsewhere = image.parent.with_name(CLASSES[draw % 3]) / f"{draw}-{number}.png"
            match edit:
                case "add" | "repaint":
                    paint(elsewhere if edit == "add" else image, draw)
                case "remove":
                    image.unlink()
                case "relabel":
                    image.rename(elsewhere)
                case "copy":
                    shutil.copy(image, elsewhere)
        grown = build("caches")
        assert grown.images_computed == sum(key not in before for key in keys())
        assert values(grown.path) == values(build("afresh").path)


@pytest.mark.slow
def test_a_build_names_the_cache_that_it_replaces_and_needs_it_no_more(dccl, grow, shapes, tiny):
    old, of_another_size = grow(), grow(image_size=32)
    paint(shapes / "blue/bar/0.png")
    lines = dccl("cache", "build", dataset=shapes, views=2, **tiny | {"image_size": 16}).out
    assert "ran on 1 of 55 images" in lines
    assert f"{old['path']} is now stale" in lines
    assert of_another_size["path"] not in lines
    assert grow()["stale_caches"] == [old["path"]]
    dccl(*shlex.split(lines.splitlines()[-1])[1:])
    new = grow()
    assert (new["stale_caches"], new["images_computed"]) == ([], 0)
    assert_is_as_from_nothing(new, grow)


@pytest.mark.slow
def test_a_label_corrected_in_a_table_computes_nothing(grow, shapes):
    images = sorted(path.relative_to(shapes) for path in shapes.rglob("*.png"))
    rows = [f"{path},{path.parts[0]},{path.parts[1]}" for path in images]
    table = shapes / "labels.csv"
    table.write_text("\n".join(["path,domain,label", *rows]))
    old = grow(dataset=table)
    table.write_text(table.read_text().replace("blue,bar", "blue,post", 1))
    grown = grow(dataset=table)
    assert (grown["images_computed"], grown["stale_caches"]) == (0, [old["path"]])
    assert_is_as_from_nothing(grown, grow, dataset=table)


@pytest.mark.slow
@pytest.mark.parametrize("damaged", [SHARD, "tables/pixels.zarr/c.0.0.0.0", "views.npy"])
def test_damage_is_not_copied(grow, shapes, damaged):
    flip_a_bit(Path(grow()["path"]) / damaged)
    paint(shapes / "blue/bar/0.png")
    grown = grow()
    assert grown["images_computed"] == (1 if "pixels" in damaged else 55)
    assert_is_as_from_nothing(grown, grow)


@pytest.mark.slow
@pytest.mark.parametrize(
    "other", [{"precision": "bf16"}, {"probes": 1}, {"augment": "standard"}, {"weights": 1}]
)
def test_rows_that_were_made_otherwise_are_not_copied(grow, shapes, random_weights, other):
    grow(**{"weights": random_weights("test_resnet", seed=1)} if "weights" in other else other)
    (shapes / "blue/bar/000.png").unlink()
    grown = grow()
    assert (grown["images_computed"], grown["stale_caches"]) == (53, [])
    assert_is_as_from_nothing(grown, grow)


@pytest.mark.slow
def test_a_vits_rows_are_copied_from_the_other_store(grow, shapes, random_weights):
    flags = {"backbone": "test_vit", "weights": random_weights("test_vit"), "image_size": 32}
    grow(format="hdf5", **flags)
    paint(shapes / "blue/bar/0.png")
    grown = grow(**flags)
    assert grown["images_computed"] == 1
    assert_is_as_from_nothing(grown, grow, **flags)
