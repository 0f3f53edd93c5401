"""What people's folders really hold."""

import shlex
import shutil
import subprocess
import sys
import unicodedata

import pytest

from featcache.datasets.indexer import index_dataset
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


def test_litter_at_any_level_changes_nothing(root, caplog):
    clean = index_dataset(listed(root)).fingerprint
    for level in ("", "field/", "field/cat/"):
        for name in (".DS_Store", "._0.jpg", "Thumbs.db", "desktop.ini", "README.md"):
            put(root, level + name, b"litter")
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


@pytest.mark.parametrize("wrong", ["..", "field", "field/cat"])
def test_the_wrong_level_is_refused_with_the_right_one(root, wrong):
    with pytest.raises(DatasetError, match="Expected <domain>/<class>/<image>") as refusal:
        listed(root / wrong)
    assert "0.png" in str(refusal.value)
    assert f"--dataset {shlex.quote(str(root))}" in str(refusal.value)


def test_split_folders_of_unknown_data_are_not_taken_for_classes(tmp_path):
    folders(tmp_path, ["a/train", "a/val", "b/train", "b/val"])
    with pytest.raises(DatasetError, match=r"a/train/cat/0\.png"):
        listed(tmp_path)


def test_one_domain_one_class_and_no_images_are_refused(tmp_path):
    with pytest.raises(DatasetError, match="holds no images"):
        listed(tmp_path)
    with pytest.raises(DatasetError, match=r"two or more domains.*only one \(field\)"):
        listed(folders(tmp_path / "a", domains=["field"]))
    with pytest.raises(DatasetError, match=r"two or more classes.*only one \(cat\)"):
        listed(folders(tmp_path / "b", classes=["cat"]))


def test_datasets_are_read_without_torch():
    modules = ", ".join(f"featcache.datasets.{name}" for name in ("audit", "indexer"))
    script = f"import sys, {modules}, featcache.datasets.sources; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
