"""Each remedy that a message gives is followed here, and must work."""

import os
import re
import shlex
from itertools import product
from pathlib import Path

import pytest

from featcache.datasets.indexer import index_dataset
from featcache.errors import DatasetError
from tests.datasets import miniatures
from tests.datasets.miniatures import folders, listed, put, rows_of, write_csv


def refusal(source, **options):
    with pytest.raises(DatasetError) as caught:
        index_dataset(listed(source), **options)
    return str(caught.value)


def suggested(source):
    (place,) = shlex.split(re.search(r"give --dataset (.*)\. A CSV", refusal(source))[1])
    return Path(place)


@pytest.mark.parametrize(
    ("inner", "wrong"),
    [
        *(("", wrong) for wrong in ("..", "../..", "field", "field/cat")),
        *(("/images", wrong) for wrong in ("..", "field/images", "field/images/cat")),
        ("/train", ".."),
    ],
)
def test_the_wrong_level_is_refused_with_the_right_one(tmp_path, inner, wrong):
    root = folders(tmp_path / "zip/my pets", [f"field{inner}", f"studio{inner}"])
    assert "0.png" in refusal(root / wrong)
    assert suggested(root / wrong) == root
    assert len(listed(root)) == 12


def test_a_folder_with_a_table_is_refused_with_the_table(tmp_path):
    table = miniatures.spreadsheet(tmp_path / "survey")
    put(table.parent, "README.txt", b"Our pets")
    assert suggested(table.parent) == table


@pytest.mark.parametrize("places", [("lone",), ("a/x/y", "b/x/y")])
def test_no_place_is_suggested_that_would_be_refused(tmp_path, places):
    root = folders(tmp_path / "odd", places)
    assert "--dataset" not in refusal(root / "lone" if len(places) == 1 else root)


def test_splits_above_the_domains_must_hold_all_images(tmp_path):
    places = list(product(("train", "test", "extra"), ("day", "night")))
    message = refusal(folders(tmp_path, ["/".join(place) for place in places]))
    assert "<split>/<domain>/<class>/<image>" in message
    assert "--dataset" not in message
    os.renames(tmp_path / "extra", tmp_path / "valid")
    assert listed(tmp_path).domain_counts() == {"day": 18, "night": 18}


def test_a_csv_fits_even_classes_named_as_splits(tmp_path):
    assert "CSV of path,domain,label" in refusal(folders(tmp_path, classes=("test", "train")))
    rows = sorted(
        (str(file.relative_to(tmp_path)), *file.parts[-3:-1]) for file in tmp_path.rglob("*.png")
    )
    table = write_csv(tmp_path / "list.csv", [("path", "domain", "label"), *rows])
    assert rows_of(listed(table)) == rows


def test_an_unreadable_file_is_removed_from_a_folder_and_its_row_from_a_table(tmp_path):
    root = folders(tmp_path / "pets")
    empty = put(root, "field/cat/0.png", b"")
    assert "remove them" in refusal(root)
    empty.unlink()
    assert len(index_dataset(listed(root))) == 11

    table = miniatures.spreadsheet(tmp_path / "survey")
    clean = table.read_text()
    table.write_text(clean + "absent.png,field,cat\n")
    assert "delete their rows" in refusal(table)
    assert len(index_dataset(listed(table), skip_unreadable=True)) == 12


def test_skipping_is_not_offered_where_it_would_empty_a_domain(dccl, tmp_path):
    root = folders(tmp_path / "pets")
    for file in root.glob("field/*/*"):
        file.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    for message in (
        refusal(root),
        dccl("data", "check", root, "--skip-unreadable", fails=True).err,
    ):
        assert "git lfs pull" in message
        assert "--skip-unreadable" not in message


def test_a_table_gains_its_header_and_moves_to_its_images(tmp_path):
    table = miniatures.spreadsheet(tmp_path / "survey")
    header, body = table.read_text().replace("pictures/", "").split("\n", 1)
    put(table.parent, "masks/field-cat-0.png")
    table.write_text(body)
    assert "Name those columns in its first line" in refusal(table)
    table.write_text(f"{header}\n{body}")
    assert "Move the table into the right one" in refusal(table)
    assert len(index_dataset(listed(table.rename(table.parent / "pictures/pets.csv")))) == 12


def test_annotations_unpacked_beside_the_camera_traps_are_found(tmp_path):
    root = miniatures.camera_traps(tmp_path / "terra")
    away = (root / "eccv_18_annotation_files").rename(tmp_path / "away")
    assert "Unpack eccv_18_annotations.tar.gz there" in refusal(root)
    away.rename(root / "eccv_18_annotation_files")
    assert listed(root).benchmark == "TerraIncognita"
