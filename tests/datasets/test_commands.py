"""`dccl data list` and `dccl data check`."""

import os
import sys

import numpy as np
import pytest
from PIL import Image

from featcache.datasets.catalogue import CATALOGUE
from tests.datasets import miniatures
from tests.datasets.miniatures import encoded, folders, noise, put


@pytest.fixture
def root(tmp_path):
    return folders(tmp_path / "pets")


def test_list_shows_the_catalogue_and_what_is_present(dccl, tmp_path, monkeypatch):
    place = miniatures.pacs(tmp_path / "store/kfold")
    monkeypatch.setenv("DCCL_DATA", str(place.parent))
    entries = {entry["name"]: entry for entry in dccl("data", "list", "--json").json}
    assert list(entries) == list(CATALOGUE)
    assert [(name, it["path"]) for name, it in entries.items() if it["present"]] == [
        ("PACS", str(place))
    ]
    shown = dccl("data", "list").out
    assert all(text in shown for text in (str(place), "586,575", "CC0", "steps 15000", "codalab"))


def test_check_counts_by_domain_and_class(dccl, root):
    put(root, "field/owl/0.png")
    report = dccl("data", "check", "--json", dataset=root).json
    assert report["domains"] == {"field": 7, "studio": 6}
    assert report["classes"] == ["cat", "dog", "owl"]
    assert report["counts"] == {"field": [3, 3, 1], "studio": [3, 3, 0]}
    assert report["gaps"] == {"studio": ["owl"]}
    assert report["unreadable"] == report["cut_short"] == report["leaks"] == []
    lines = [line.split() for line in dccl("data", "check", root).out.splitlines()]
    assert ["owl", "1", "0", "1"] in lines
    assert ["studio:", "owl"] in lines


def test_check_gives_the_official_split(dccl, tmp_path):
    report = dccl("data", "check", "--json", dataset=miniatures.camelyon17(tmp_path)).json
    assert report["splits"] == {"train": 12, "val": 6, "test": 6, "id_val": 6}


def test_many_domains_get_a_row_each(dccl, tmp_path):
    folders(tmp_path, [f"camera{number}" for number in range(9)], images=1)
    assert ["camera8", "2", "2"] in map(str.split, dccl("data", "check", ".").out.splitlines())


def test_check_fails_on_unreadable_files_unless_told_to_skip(dccl, root):
    put(root, "field/cat/empty.jpg", b"")
    put(root, "studio/dog/page.jpg", b"<html>")
    put(root, "studio/dog/cut.jpg", encoded(noise("cut", (64, 64)), "JPEG")[:-500])
    failed = dccl("data", "check", "--json", dataset=root, fails=True)
    assert failed.json["unreadable"] == ["field/cat/empty.jpg", "studio/dog/page.jpg"]
    assert failed.json["cut_short"] == ["studio/dog/cut.jpg"]
    assert all(text in failed.err for text in [*failed.json["unreadable"], "--skip-unreadable"])
    assert dccl("data", "check", "--json", dataset=root, skip_unreadable=True).json == failed.json


def test_the_same_picture_in_two_domains_is_a_leak_in_any_format(dccl, root):
    put(root, "studio/dog/copy.bmp", encoded(noise("field/cat/1.png"), "BMP"))
    put(root, "field/cat/twin.png", encoded(noise("field/cat/2.png")))
    report = dccl("data", "check", "--json", dataset=root).json
    assert report["leaks"] == [["field/cat/1.png", "studio/dog/copy.bmp"]]
    assert "field/cat/1.png = studio/dog/copy.bmp" in dccl("data", "check", root).out


def test_check_names_conflicting_labels_and_copies_within_a_domain(dccl, root):
    put(root, "field/dog/also a cat.png", encoded(noise("field/cat/1.png")))
    put(root, "studio/cat/twin.png", encoded(noise("studio/cat/2.png")))
    conflict = ["field/cat/1.png", "field/dog/also a cat.png"]
    report = dccl("data", "check", "--json", dataset=root).json
    assert (report["conflicts"], report["leaks"]) == ([conflict], [])
    assert report["copies"] == [conflict, ["studio/cat/2.png", "studio/cat/twin.png"]]
    assert f"conflicting labels: 1\n  {' = '.join(conflict)}" in dccl("data", "check", root).out


def test_a_line_break_in_a_name_breaks_no_line(dccl, tmp_path):
    root = folders(tmp_path / "a\nNEXT", ["b\nNEXT", "field"], ["c\nNEXT", "dog"])
    put(root, "field/C\nNEXT/blank.png", encoded(Image.new("L", (5, 5))))
    for name in ("empty.png", "raw.cr3"):
        put(root, f"b\nNEXT/dog/d\nNEXT {name}", b"")
    put(root, "field/dog/e\nNEXT.png", encoded(noise("field/dog/0.png")))
    for place in (root, root / "field", root / "absent"):
        shown = dccl("data", "check", place, fails=place.name != "field")
        assert "\nNEXT" not in shown.out + shown.err
        assert r"\nNEXT" in shown.err


def test_the_contact_sheet_has_classes_down_and_domains_across(dccl, tmp_path):
    colours = {"a/x": "red", "b/x": "lime", "a/y": "blue"}
    for cell, colour in colours.items():
        put(tmp_path, f"cells/{cell}/0.png", encoded(Image.new("RGB", (5, 5), colour)))
    dccl("data", "check", "cells", contact_sheet="out/sheet.png")
    sheet = np.array(Image.open("out/sheet.png"))
    red, lime, blue = (np.argwhere((sheet == rgb).all(axis=2))[0] for rgb in 255 * np.eye(3))
    assert np.sign([lime - red, blue - red]).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check"], "--dataset"),
        (["check", "pets", "--contact-sheet", "sheet.docx"], ".png"),
        (["check", "VLCS"], "dccl data download VLCS"),
        (["download", "PAKS"], "PACS, VLCS"),
    ],
)
def test_a_mistake_gets_its_remedy(dccl, words, message):
    assert message in dccl("data", *words, fails=True).err


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes")
def test_control_characters_and_stray_bytes_in_names_are_spelt_out(dccl, tmp_path):
    classes = ["\x1b[2Jgone", os.fsdecode(b"caf\xe9")]
    root = folders(tmp_path / "odd", classes=classes)
    shown = dccl("data", "check", root, contact_sheet="sheet.jpg").out
    assert "\x1b" not in shown
    assert r"\x1b[2Jgone" in shown
    assert dccl("data", "check", root, "--json").json["classes"] == classes
