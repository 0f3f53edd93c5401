"""What people's folders really hold."""

import os
import shutil
import subprocess
import sys
import unicodedata

import pytest

from featcache.datasets.indexer import index_dataset
from featcache.datasets.listings import Use
from featcache.datasets.own_split import marked_counts
from featcache.errors import DatasetError
from tests.datasets.miniatures import encoded, folders, listed, noise, put, rows_of


@pytest.fixture
def root(tmp_path):
    return folders(tmp_path / "my pets")


def test_rows_sort_by_domain_then_class_then_path(root, caplog):
    listing = listed(root)
    assert (listing.name, listing.benchmark, listing.decoding) == ("my pets", None, "viewer")
    assert (listing.domains, listing.classes) == (("field", "studio"), ("cat", "dog"))
    assert rows_of(listing)[2:4] == [
        ("field/cat/2.png", "field", "cat"),
        ("field/dog/0.png", "field", "dog"),
    ]
    assert listing.paths == sorted(listing.paths)
    assert not caplog.text


def test_listing_opens_no_image(root):
    put(root, "field/cat/0.png", b"no image")
    assert len(listed(root)) == 12


def test_a_class_keeps_its_label_where_another_is_missing(tmp_path, caplog):
    folders(tmp_path, ["A"], "abc")
    folders(tmp_path, ["B"], "ac")
    listing = listed(tmp_path)
    assert listing.labels[listing.paths.index("B/c/0.png")] == 2
    assert listing.gaps() == {"B": ["b"]}
    assert "B has no b" in caplog.text


@pytest.mark.parametrize("empty", ["field/ant", "aviary/cat", "aviary"])
def test_an_empty_folder_is_named_and_shifts_nothing(root, caplog, empty):
    clean = index_dataset(listed(root)).fingerprint
    put(root, f"{empty}/.DS_Store", b"")
    assert index_dataset(listed(root)).fingerprint == clean
    assert empty in caplog.text


def test_quiet_listing_warns_of_nothing(root, caplog):
    (root / "field/ant").mkdir()
    listed(root, quiet=True)
    assert not caplog.text


def test_a_class_spelt_in_two_cases_is_one(root, caplog):
    (root / "field/dog").rename(root / "field/Dog")
    listing = listed(root)
    assert listing.classes == ("cat", "dog")
    assert ("field/Dog/0.png", "field", "dog") in rows_of(listing)
    assert "'Dog' and 'dog'" in caplog.text


def test_accents_from_macos_and_stray_spaces_make_no_new_class(tmp_path):
    folders(tmp_path, ["a"], ["café", "tea"])
    folders(tmp_path, ["b"], [unicodedata.normalize("NFD", "café"), "tea "])
    assert listed(tmp_path).classes == ("café", "tea")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that tells case apart")
def test_two_cases_within_one_domain_stay_two_classes(tmp_path, caplog):
    assert listed(folders(tmp_path, classes="Aa")).classes == ("A", "a")
    assert "'A' and 'a'" in caplog.text


def test_junk_files_at_any_level_change_nothing(root, caplog):
    clean = index_dataset(listed(root)).fingerprint
    for level in ("", "field/", "field/cat/"):
        for name in (".DS_Store", "._0.jpg", "Thumbs.db", "desktop.ini", "README.md"):
            put(root, level + name, b"junk")
        for name in (".ipynb_checkpoints/0-checkpoint.png", "__MACOSX/cat/0.png", "@eaDir/0.png"):
            put(root, level + name)
    assert index_dataset(listed(root)).fingerprint == clean
    assert not caplog.text


def test_every_usual_format_and_name_is_read(root):
    formats = {"a.JPG": "JPEG", "b.jpeg": "JPEG", "c.webp": "WEBP", "d.bmp": "BMP"}
    formats |= {"e.tif": "TIFF", "f.TIFF": "TIFF", "g.gif": "GIF", "really a png é.jpg": "PNG"}
    for name, format in formats.items():
        put(root, f"field/cat/{name}", encoded(noise(name), format))
    put(root, "field/cat/second day/0.png")
    index = index_dataset(listed(root))
    assert index.class_counts().tolist() == [[3 + len(formats) + 1, 3], [3, 3]]
    assert set(index.files["width"]) == {12}


def test_linked_folders_are_followed_but_not_in_circles(root, tmp_path):
    clean = listed(root).paths
    for inner in ("field/cat", "studio"):
        (root / inner).symlink_to(shutil.move(root / inner, tmp_path))
    (root / "field/dog/up").symlink_to(root)
    assert listed(root).paths == clean


def test_what_is_left_out_is_named(root, caplog):
    put(root, "field/cover.png")
    put(root, "field/cat/phone.HEIC", b"")
    (root / "unmounted").symlink_to(root / "nowhere")
    assert len(listed(root)) == 12
    for name in ("field/cover.png", "field/cat/phone.HEIC", "unmounted"):
        assert name in caplog.text


def test_an_image_is_read_whatever_its_name(root, caplog):
    names = ["a.mpo", "0a1b2c", "photo.jpg?w=300", "1.2.840.113", "b.jpg_large"]
    for name in names:
        put(root, f"field/cat/{name}", encoded(noise(name), "JPEG"))
    assert {f"field/cat/{name}" for name in names} < set(index_dataset(listed(root)).paths)
    assert not caplog.text


def test_any_other_file_is_named(root, caplog):
    others = {
        "a.CR3": b"\0\0\0\x18ftypcrx ",
        "thumbnail first.ARW": encoded(noise("raw"), "TIFF"),
        "0.png.bak": None,
        "clip.mp4": b"\0\0\0\x18ftypmp42",
        "BMW": b"BMW is no bitmap, though it starts like one",
        "empty": b"",
    }
    for name, content in others.items():
        put(root, f"field/cat/{name}", content)
    os.mkfifo(root / "field/cat/pipe")
    listing = listed(root)
    assert len(listing) == 12
    assert set(listing.left_out) == {f"field/cat/{name}" for name in [*others, "pipe"]}
    assert all(path in caplog.text for path in listing.left_out)


def test_images_without_suffixes_make_a_dataset_but_do_not_unmake_one(root, tmp_path, caplog):
    put(root, "thumbnails/a/b/0a1b2c")
    assert len(listed(root)) == 12
    assert "thumbnails/a/b/0a1b2c" in caplog.text
    for file in root.glob("*/*/*.png"):
        put(tmp_path / "bare", file.relative_to(root).with_suffix(""))
    assert len(listed(tmp_path / "bare")) == 12


@pytest.mark.parametrize(
    "places",
    [
        ["field/images", "studio/images"],  # Office-31
        ["field/train", "field/valid", "studio/Train", "studio/test_set"],
        ["field", "studio/studio"],
        ["field/train/images", "field/val/images", "studio/images/train"],
    ],
)
def test_what_stands_between_a_domain_and_its_classes_is_passed_over(tmp_path, places):
    listing = listed(folders(tmp_path, places))
    assert (listing.domains, listing.classes) == (("field", "studio"), ("cat", "dog"))
    assert len(listing) == 6 * len(places)
    for path, domain, label in rows_of(listing):
        assert (domain, label) == (path.split("/")[0], path.split("/")[-2])


def test_a_stray_image_makes_no_class_of_what_wraps_the_classes(tmp_path, caplog):
    clean = rows_of(listed(folders(tmp_path, ["field/images", "studio/images"])))
    put(tmp_path, "field/images/preview.png")
    assert rows_of(listed(tmp_path)) == clean
    assert "field/images/preview.png" in caplog.text


def test_unlabelled_images_and_empty_classes_in_splits_are_named(tmp_path, caplog):
    folders(tmp_path, ["a/train", "a/valid", "b/train"])
    put(tmp_path, "a/test/9.png")
    (tmp_path / "b/train/owl").mkdir()
    assert listed(tmp_path).classes == ("cat", "dog")
    assert all(text in caplog.text for text in ("a/test/9.png", "b/train/owl"))


@pytest.mark.parametrize(
    "classes",
    [
        ("train", "test"),
        ("Training", "val", "unlabelled"),
        ("train", "eval"),
        ("train", "test1"),
        ("seg_train", "seg_test"),
    ],
)
@pytest.mark.parametrize("use", Use)
def test_splits_are_not_taken_for_classes(tmp_path, classes, use):
    with pytest.raises(DatasetError, match="are splits, not classes"):
        listed(folders(tmp_path, classes=classes), use=use)


@pytest.mark.parametrize(
    "classes", [("freight_train", "toy_train"), ("blood_test", "toy_train"), ("test1", "test2")]
)
def test_a_split_s_word_in_a_name_makes_no_split(tmp_path, classes):
    assert listed(folders(tmp_path, classes=classes)).classes == classes


def test_splits_may_be_named_for_their_domain(tmp_path):
    listing = listed(folders(tmp_path, ["a/a_train", "a/a_test", "b/b_train", "b/b_test"]))
    assert listing.class_counts().tolist() == [[6, 6], [6, 6]]
    assert marked_counts(listing) == {"train": 12, "test": 12}


def test_a_train_may_be_a_class(tmp_path, caplog):
    folders(tmp_path, ["a"], ["car", "train"])
    folders(tmp_path, ["b"], ["train", "train/steam"])
    assert listed(tmp_path).class_counts().tolist() == [[3, 3], [0, 6]]
    assert "split" not in caplog.text


def test_one_domain_one_class_and_no_images_are_refused(tmp_path):
    with pytest.raises(DatasetError, match="holds no images"):
        listed(tmp_path)
    with pytest.raises(DatasetError, match=r"two or more domains.*only one \(field\)"):
        listed(folders(tmp_path / "a", domains=["field"]))
    with pytest.raises(DatasetError, match=r"two or more classes.*only one \(cat\)"):
        listed(folders(tmp_path / "b", classes=["cat"]))


@pytest.mark.slow
def test_datasets_are_read_without_torch():
    modules = ", ".join(f"featcache.datasets.{name}" for name in ("audit", "indexer"))
    script = f"import sys, {modules}, featcache.datasets.sources; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
