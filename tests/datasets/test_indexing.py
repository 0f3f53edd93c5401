import io
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import xxhash

from featcache.datasets import indexer
from featcache.datasets.indexer import changes, index_dataset
from featcache.datasets.stamps import read_stamps
from featcache.errors import DatasetError
from tests.datasets import miniatures
from tests.datasets.miniatures import encoded, folders, listed, noise, put, rows_of

UNREADABLE = {
    "field/cat/00 empty.jpg": b"",
    "field/dog/half.png": encoded(noise("half"))[:100],
    "studio/cat/page.jpg": b"<!DOCTYPE html><title>403</title>",
}


@pytest.fixture
def root(tmp_path):
    return folders(tmp_path / "pets")


@pytest.fixture
def spoilt(root):
    for path, content in UNREADABLE.items():
        put(root, path, content)
    return root


def overwrite_unnoticed(path):
    """Other bytes under the same size and time, to show whether the file is read."""
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_each_row_has_its_own_files_facts(tmp_path):
    index = index_dataset(listed(folders(tmp_path, images=50)))
    for path, facts in zip(index.paths, index.files, strict=True):
        content = (tmp_path / path).read_bytes()
        assert facts["hash"].tobytes() == xxhash.xxh3_128_digest(content)
        assert (facts["width"], facts["height"], facts["size"]) == (12, 10, len(content))


def test_the_error_names_every_unreadable_file(spoilt):
    many = [put(spoilt, f"studio/dog/bad{number}.jpg", b"").name for number in range(150)]
    (spoilt / "field/cat/gone.jpg").symlink_to("nowhere")
    with pytest.raises(DatasetError, match="--skip-unreadable") as refusal:
        index_dataset(listed(spoilt))
    assert all(name in str(refusal.value) for name in [*UNREADABLE, *many, "gone.jpg"])


def test_skipping_keeps_rows_and_labels_aligned(spoilt, tmp_path, caplog):
    index = index_dataset(listed(spoilt), skip_unreadable=True)
    clean = index_dataset(listed(folders(tmp_path / "clean")))
    assert (rows_of(index), index.fingerprint) == (rows_of(clean), clean.fingerprint)
    assert index.skipped == tuple(UNREADABLE)
    assert all(path in caplog.text for path in UNREADABLE)


def test_skipping_keeps_the_official_split_aligned(tmp_path):
    listing = listed(miniatures.camelyon17(tmp_path))
    (tmp_path / listing.paths[2]).unlink()
    index = index_dataset(listing, skip_unreadable=True)
    np.testing.assert_array_equal(index.parts, np.delete(listing.parts, 2))


def test_a_domain_cannot_be_skipped_whole(root):
    put(root, "zoo/cat/0.png", b"")
    with pytest.raises(DatasetError, match="No image of zoo"):
        index_dataset(listed(root), skip_unreadable=True)


def test_a_jpeg_cut_short_is_kept_and_named(root, caplog):
    put(root, "field/cat/cut.jpg", encoded(noise("cut", (64, 48)), "JPEG")[:-500])
    index = index_dataset(listed(root))
    [facts] = index.files[index.files["cut_short"]]
    assert (facts["width"], facts["height"], len(index)) == (64, 48, 13)
    assert "field/cat/cut.jpg" in caplog.text


def restamped(index):
    """As on a file system whose stamps do not show a change."""
    return replace(index, stamps=read_stamps(index.root, index.paths))


def test_a_known_index_spares_only_untouched_files(root):
    known = index_dataset(listed(root))
    overwrite_unnoticed(root / "field/cat/0.png")
    with pytest.raises(DatasetError, match=r"field/cat/0\.png"):
        index_dataset(listed(root), known=[known])
    known = restamped(known)
    with pytest.raises(DatasetError, match=r"field/cat/0\.png"):
        index_dataset(listed(root), known=[known], rehash=True)
    put(root, "field/cat/00.png")
    put(root, "studio/dog/2.png", encoded(noise("new", (5, 7))))
    index = index_dataset(listed(root), known=[known])
    assert (index.files[0], index.files[2]) == (known.files[0], known.files[1])
    assert index.files[-1]["width"] == 5
    for foreign in (replace(known, decoding="plain"), replace(known, root=root.parent)):
        with pytest.raises(DatasetError, match=r"field/cat/0\.png"):
            index_dataset(listed(root), known=[foreign])


def test_moving_and_touching_change_nothing(spoilt, tmp_path):
    index = index_dataset(listed(spoilt), skip_unreadable=True)
    moved = shutil.copytree(spoilt, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    assert changes(index, listed(moved)) == []
    assert index_dataset(listed(moved), skip_unreadable=True).fingerprint == index.fingerprint


def test_only_touched_files_are_hashed_again(root):
    index = index_dataset(listed(root))
    overwrite_unnoticed(root / "field/cat/0.png")
    index = restamped(index)
    put(root, "studio/dog/1.png", encoded(noise("other", (7, 7))))
    assert changes(index, listed(root)) == ["changed: studio/dog/1.png"]


def test_added_and_removed_files_are_named(root):
    index = index_dataset(listed(root))
    (root / "field/cat/0.png").rename(root / "field/dog/9.png")
    assert changes(index, listed(root)) == ["added: field/dog/9.png", "removed: field/cat/0.png"]


def test_a_skipped_file_counts_once_it_is_repaired(spoilt):
    index = index_dataset(listed(spoilt), skip_unreadable=True)
    (spoilt / "field/dog/half.png").unlink()
    assert changes(index, listed(spoilt)) == []
    put(spoilt, "studio/cat/page.jpg")
    assert changes(index, listed(spoilt)) == ["added: studio/cat/page.jpg"]


def test_a_new_label_is_a_change(tmp_path):
    table = miniatures.spreadsheet(tmp_path)
    index = index_dataset(listed(table))
    table.write_text(table.read_text().replace("cat-1.png,field,cat", "cat-1.png,field,ant"))
    assert changes(index, listed(table)) == ["relabelled: pictures/field-cat-1.png"]


def test_a_renamed_class_is_a_change_though_its_number_stays(tmp_path):
    table = miniatures.spreadsheet(tmp_path)
    index = index_dataset(listed(table))
    table.write_text(table.read_text().replace(",cat\n", ",cats\n"))
    np.testing.assert_array_equal(listed(table).labels, index.labels)
    assert changes(index, listed(table)) == [
        f"relabelled: {path}" for path in sorted(index.paths) if "cat" in path
    ]


def test_a_row_that_moves_to_another_part_of_the_split_is_a_change(tmp_path):
    listing = listed(miniatures.camelyon17(tmp_path))
    index, parts = index_dataset(listing), listing.parts.copy()
    parts[0] = (parts[0] + 1) % 3
    assert changes(index, replace(listing, parts=parts)) == [f"relabelled: {listing.paths[0]}"]
    assert len(changes(index, replace(listing, parts=None))) == len(index)


def test_an_unchanged_dataset_is_not_compared_label_by_label(spoilt, monkeypatch):
    index = index_dataset(listed(spoilt), skip_unreadable=True)
    monkeypatch.delattr(indexer, "_labels")
    assert changes(index, listed(spoilt)) == []


def test_a_write_just_after_a_file_is_read_shows_as_a_change(root, monkeypatch):
    listing, other = listed(root), encoded(noise("other", (7, 7)))
    path = root / listing.paths[0]
    first, in_memory = path.read_bytes(), io.BytesIO

    def overwriting(content):
        if content == first:
            path.write_bytes(other)
        return in_memory(content)

    with monkeypatch.context() as patch:
        patch.setattr(io, "BytesIO", overwriting)
        index = index_dataset(listing)
    assert changes(index, listed(root)) == [f"changed: {listing.paths[0]}"]
