"""Which images a model gets wrong: as a spreadsheet, a page and activation maps."""

import base64
import csv
import html
import io
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.pictures import write_dataset

AWKWARD = "=1+<b>é"


@pytest.fixture
def site():
    """Its discs are filed as bars, and it has a class that the model lacks."""
    folder = (write_dataset(Path("other"), seed=5) / "blue").rename("@site")
    for file in list(folder.glob("disc/*")):
        file.rename(folder / "bar" / f"{AWKWARD}{file.name}")
    (folder / "post").rename(folder / AWKWARD)
    (folder / "disc").rmdir()
    return folder


def lines_of(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_the_spreadsheet_the_page_and_the_maps_show_the_same_mistakes(dccl, learnt, site):
    flags = {"dataset": site, "json": True}
    found = dccl("evaluate", learnt["path"], predictions="p.csv", out="p.html", **flags).json
    lines = lines_of("p.csv")
    assert list(lines[0]) == ["path", "domain", "label", "predicted", "probability", "confidence"]
    assert {(one["domain"], one["label"]) for one in lines} == {
        ("'@site", "bar"),
        ("'@site", f"'{AWKWARD}"),
    }
    said = dccl("predict", learnt["path"], *(one["path"] for one in lines), "--json").json
    assert [(one["label"], f"{one['probability']:.4f}") for one in said] == [
        (one["predicted"], one["probability"]) for one in lines
    ]
    wrong = [one for one in said if "/bar/" in one["path"] and one["label"] != "bar"]
    assert len(wrong) == round(12 * (1 - found["accuracy"])) > 2
    wrong = [Path(one["path"]).name for one in sorted(wrong, key=lambda one: -one["confidence"])]

    page = Path("p.html").read_text()
    pictures = re.findall(r'<img src="data:image/jpeg;base64,([^"]*)" alt="([^"]*)"', page)
    assert [Path(html.unescape(name)).name for _, name in pictures[:-6]] == wrong
    assert max(Image.open(io.BytesIO(base64.b64decode(pictures[0][0]))).size) == 224
    assert AWKWARD not in page
    assert not re.search('<script|href=|url\\(|src="(?!data:)', page)

    shown = dccl("analyze", "cam", learnt["path"], mistakes=True, images=2, **flags).json["images"]
    assert [Path(one["path"]).name for one in shown] == wrong[:2]


def test_no_mistake_draws_no_map(dccl, learnt, source):
    said = dccl("predict", learnt["path"], source / "blue", "--json").json[0]
    (folder := Path("easy", said["label"])).mkdir(parents=True)
    shutil.copy(said["path"], folder)
    assert "no mistake" in dccl("analyze", "cam", learnt["path"], mistakes=True, dataset="easy").out
    assert not Path("cam.png").exists()
    folder.rename("easy/ring")
    refused = dccl("analyze", "cam", learnt["path"], mistakes=True, dataset="easy", fails=True)
    assert "the model's classes" in refused.err


def test_a_page_takes_its_pictures_from_the_cache_once_the_files_are_gone(
    dccl, trained, tiny, shapes
):
    cache = dccl("cache", "build", "--json", dataset=shapes, views=1, **tiny).json["path"]
    run = trained(cache=cache, algorithm="erm", steps=1, seed=9)
    shutil.rmtree(shapes)
    found = dccl("evaluate", run["path"], "--json", out="p.html").json
    assert Path("p.html").read_text().count("<img") == round(18 * (1 - found["accuracy"])) > 0


def test_outputs_are_checked_before_the_work_and_spare_the_dataset(dccl, learnt):
    assert ".html file" in dccl("evaluate", learnt["path"], out="page.pdf", fails=True).err
    dccl("evaluate", learnt["path"], predictions="p.csv")
    flags = {"dataset": "p.csv", "json": True}
    assert dccl("evaluate", learnt["path"], **flags).json["accuracy"] == learnt["test_accuracy"]
    refused = dccl("evaluate", learnt["path"], predictions="./p.csv", fails=True, **flags)
    assert "is the dataset" in refused.err


def test_predictions_spare_the_list_that_the_run_trained_on(dccl, trained, tiny, shapes):
    rows = [f"{file},{file.parts[-3]},{file.parts[-2]}" for file in shapes.glob("*/*/*")]
    Path("labels.csv").write_text("\n".join(["path,domain,label", *rows]))
    run = trained(**tiny, cache=None, dataset="labels.csv", algorithm="erm", steps=1)["path"]
    for flags in ({}, {"dataset": shapes / "red"}):
        refused = dccl("evaluate", run, predictions="labels.csv", fails=True, **flags)
        assert "is the dataset" in refused.err


def test_copies_of_training_images_are_named_and_left_out(dccl, learnt, source, site):
    own = dccl("evaluate", learnt["path"], "--json", all_images=True)
    assert (own.json["copies"], "copies" in own.err) == ([], False)
    dccl("evaluate", learnt["path"], domain="green", predictions="validation.csv")
    validating = {Path(one["path"]) for one in lines_of("validation.csv")}
    shutil.copy(min(validating), site / "bar" / "fair.png")
    shutil.copy(min(set(source.glob("green/*/*")) - validating), site / "bar" / "again.png")
    outcome = dccl("evaluate", learnt["path"], "--json", dataset=site)
    assert [Path(path).name for path in outcome.json["copies"]] == ["again.png"]
    assert (outcome.json["left_out"], outcome.json["images"]) == (1, 13)


def test_the_page_has_the_terminals_warnings(dccl, learnt, site):
    said = dccl("evaluate", learnt["path"], dataset=site, out="p.html").err
    shown = re.findall('<p class="warning">(.*)</p>', html.unescape(Path("p.html").read_text()))
    assert shown == re.findall("Warning: (.*)", said)
    assert "knows no class" in shown[0]


def test_a_rejected_picture_names_the_class_that_its_confidence_is_of(dccl, learnt, site):
    def captions(**flags):
        dccl("evaluate", learnt["path"], dataset=site, out="p.html", **flags)
        return re.findall("→ (.*)", Path("p.html").read_text())

    strict = captions(unknown=1)
    assert [one.removesuffix(" (rejected)") for one in strict] == captions() != strict
