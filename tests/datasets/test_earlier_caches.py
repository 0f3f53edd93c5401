"""No cache turns stale because other files can be read than when it was built."""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

from featcache.cache.format.index_file import encode_index
from featcache.datasets.images import content_hash, read_if_unchanged
from featcache.datasets.indexer import changes, index_dataset
from featcache.errors import DatasetError
from tests.datasets import miniatures
from tests.datasets.miniatures import encoded, folders, jpeg_claiming, listed, noise, png_chunk, put
from tests.training import sample_network  # noqa: F401

PINNED = Path(__file__).parents[1] / "training/samples/pinned"
PNG = encoded(noise("tagged"))
LARGE_PROFILE = PNG[:33] + png_chunk(b"iCCP", b"icc\0\0" + zlib.compress(bytes(2 << 20))) + PNG[33:]
DAMAGED_TEXT = PNG[:33] + png_chunk(b"tEXt", b"a\0b", checksum=0) + PNG[33:]


def released(index, **changes):
    return replace(index, stamps=None, **changes)


@pytest.mark.slow
def test_a_released_cache_beside_images_that_it_left_out_trains_only_if_named(dccl, monkeypatch):
    shutil.copytree(PINNED, ".", dirs_exist_ok=True)
    pins = json.loads((PINNED / "pins.json").read_text())
    network = pins["network"]
    with monkeypatch.context() as release:
        release.setattr(
            "featcache.cache.build.plan.encode_index", lambda index: encode_index(released(index))
        )
        cache = dccl("cache", "build", "--json", views=2, **network).json
    assert cache["identity"] == pins["caches"]["aggressive"]["identity"]  # the release's
    for path in ("red/bar/a.mpo", "red/ring/0a1b2c", "grey/bar/0a1b2c"):
        put(Path("shapes"), path, encoded(noise(path), "JPEG"))

    flags = network | pins["run"] | {"split": "domainbed"}
    trained = dccl("train", "--json", cache=cache["path"], **flags)
    assert Path(trained.json[0]["path"]).name == pins["runs"][0]["folder"]
    assert "red/bar/a.mpo" in trained.err
    assert "added: red/bar/a.mpo" in dccl("train", "--use-cache", fails=True, **network).err

    rebuilt = dccl("cache", "build", "--json", views=2, **network).json
    assert (rebuilt["images"], rebuilt["stale_caches"]) == (21, [cache["path"]])
    assert dccl("train", "--use-cache", "--json", **network, **pins["run"]).json[0]["images"] == 21


def test_a_new_cache_overlooks_no_image(tmp_path):
    index = index_dataset(listed(folders(tmp_path)))
    put(tmp_path, "field/cat/a.mpo")
    assert changes(index, listed(tmp_path)) == ["added: field/cat/a.mpo"]


def test_once_a_cache_has_such_an_image_another_is_a_change(tmp_path):
    put(folders(tmp_path), "field/cat/a.mpo")
    index = released(index_dataset(listed(tmp_path)))
    put(tmp_path, "field/cat/b.mpo")
    assert changes(index, listed(tmp_path)) == ["added: field/cat/b.mpo"]


def test_such_an_image_hides_no_change(tmp_path):
    index = released(index_dataset(listed(folders(tmp_path))))
    put(tmp_path, "field/cat/a.mpo")
    put(tmp_path, "field/cat/0.png", encoded(noise("other", (5, 5))))
    assert changes(index, listed(tmp_path)) == ["changed: field/cat/0.png"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [jpeg_claiming(12_000, 9_000), LARGE_PROFILE],
    ids=["108 megapixels", "large profile"],
)
def test_a_file_that_had_to_be_skipped_is_no_change(tmp_path, caplog, content):
    index = released(index_dataset(listed(folders(tmp_path))), skipped=("field/cat/new.jpg",))
    put(tmp_path, "field/cat/new.jpg", content)
    assert changes(index, listed(tmp_path)) == []
    assert "field/cat/new.jpg" in caplog.text
    assert changes(index, listed(tmp_path), strict=True) == ["added: field/cat/new.jpg"]


@pytest.mark.parametrize("name", ["field/cat/tagged.png", "field/cat/tagged"])
def test_an_indexed_file_that_pillow_cannot_read_is_no_change(tmp_path, name):
    path = put(folders(tmp_path), name, PNG)
    index = index_dataset(listed(tmp_path))
    path.write_bytes(DAMAGED_TEXT)
    assert changes(index, listed(tmp_path)) == [f"changed: {name}"]

    with path.open("rb") as file:
        stored_hash = content_hash(file)
    index.files["hash"][index.paths.index(name)] = stored_hash  # as the release indexed it
    assert changes(index, listed(tmp_path)) == []
    with pytest.raises(DatasetError, match=r"Cannot read .*tagged.*checksum"):
        read_if_unchanged(path, stored_hash, 8, "viewer")


def test_nor_is_a_row_whose_file_was_not_found(tmp_path, caplog):
    table = miniatures.spreadsheet(tmp_path)
    index = released(index_dataset(listed(table)), skipped=("Pictures/NEW",))
    table.write_text(table.read_text() + "Pictures/NEW,field,cat\n")
    put(tmp_path, "pictures/new.png")
    assert changes(index, listed(table)) == []
    assert "pictures/new.png" in caplog.text
