"""`dccl data audit`: wrong labels, near-copies, rare classes, and the table of corrections."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from featcache.datasets.sources import list_dataset
from tests.pictures import write_dataset
from tests.training.test_cross_validation import index_of
from trainer.analyses.audit import outputs, suspects
from trainer.engine.linear import Examples

ODD = '=</script><b>"é,'


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def table(dccl, tiny, tmp_path):
    """With a wrong label, a copy under another label and domain, and a rare class."""
    root = write_dataset(tmp_path / "shapes", per_class=10)
    Image.open(root / "red/disc/001.png").save(root / "blue/bar/099.bmp")
    labels = {"red/bar/003.png": "post", "green/disc/004.png": f"'{ODD}"}
    with Path("photos.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "domain", "label", "patient", "split"])
        for number, path in enumerate(sorted(root.glob("*/*/*"))):
            label = labels.get(str(path.relative_to(root)), path.parent.name)
            part = "test" if path.stem == "009" else "train"
            writer.writerow([path.relative_to(tmp_path), path.parts[-3], label, f"p{number}", part])
    dccl("cache", "build", dataset="photos.csv", views=0, **tiny)
    return "photos.csv"


@pytest.mark.parametrize("most", [5000, 200])
def test_planted_labels_come_first_and_copies_do_not_vouch(monkeypatch, most):
    monkeypatch.setattr(suspects, "MOST_IMAGES", most)
    true = np.arange(300) % 3
    values = np.random.default_rng(0).normal(size=(300, 200)) + 7 * np.eye(200)[true]
    labels, groups = true.copy(), np.arange(300)
    labels[:6] = (true[:6] + 1) % 3
    values[6:12], labels[6:12], groups[6:12] = values[0], labels[0], 0
    examples = Examples(values.__getitem__, index_of(labels), torch.device("cpu"))
    found = suspects.judge_labels(examples, groups).suspects[:12]
    assert {one.row for one in found} == set(range(12))
    assert all(one.suggested == str(true[one.row if one.row < 6 else 0]) for one in found)


def test_an_audit_finds_each_fault_and_its_page_keeps_text_as_text(dccl, table):
    found = dccl("data", "audit", "--json", dataset=table, out="audit.html", device="cpu").json
    copy, planted = found["suspects"][:2]
    assert copy["path"] == str(Path("shapes/blue/bar/099.bmp").absolute())
    assert (copy["label"], copy["suggested"]) == ("bar", "disc")
    assert planted["path"] == str(Path("shapes/red/bar/003.png").absolute())
    assert planted["label"] == "post" != planted["suggested"]
    (copies,) = found["copies"]
    assert copies["labels_differ"]
    assert copies["domains_differ"]
    assert [Path(image["path"]).name for image in copies["images"]] == ["099.bmp", "001.png"]
    assert found["rare_classes"] == [{"name": ODD, "images": 1, "groups": 1}]
    page = Path("audit.html").read_text()
    assert page.count("</script>") == 2
    assert page.count("data:image/jpeg") >= len(found["suspects"])
    embedded = json.loads(re.search('id="table">(.*?)</script>', page)[1])
    assert len(embedded["lines"]) == found["images"] == 91
    assert ODD in embedded["classes"]


@pytest.mark.slow
def test_corrections_are_the_whole_dataset_wherever_they_lie(dccl, table, monkeypatch):
    monkeypatch.setattr(outputs, "SURE", 0)
    flags = {"dataset": table, "device": "cpu"}
    found = dccl("data", "audit", "--json", corrections="fixed.csv", **flags).json
    Path("Downloads").mkdir()
    saved = shutil.copy("fixed.csv", "Downloads")
    before, after = (list_dataset(name, Path()) for name in (table, saved))
    assert (after.classes, after.domains) == (before.classes, before.domains)
    rows = {row["path"]: row for row in rows_of(saved)}
    suggested = {one["path"]: one["suggested"] for one in found["suspects"]}
    for old in rows_of(table):
        new = rows.pop(str(Path(old["path"]).absolute()))
        is_taken = new["path"] in suggested and old["split"] != "test"
        assert new["label"] == (suggested[new["path"]] if is_taken else old["label"])
        assert new["label_origin"] == ("model-labelled" if is_taken else "")
        assert all(new[name] == old[name] for name in ("domain", "patient", "split"))
    assert not rows

    assert "is the dataset" in dccl("data", "audit", corrections=table, fails=True, **flags).err
    Path("fixed.csv").write_text("edited")
    assert "exists" in dccl("data", "audit", corrections="fixed.csv", fails=True, **flags).err
    assert Path("fixed.csv").read_text() == "edited"


def test_one_site_with_split_folders_and_unlabelled_images(dccl, shapes, tiny):
    Path("site").mkdir()
    shutil.move(shapes / "red", "site/train")
    shutil.move(shapes / "blue", "site/test")
    shutil.move(shapes / "green/bar", "site/train/unlabelled")
    error = dccl("data", "audit", dataset="site", fails=True).err
    assert "dccl cache build --dataset site --views 0" in error
    dccl("cache", "build", dataset="site", views=0, **tiny)
    found = dccl("data", "audit", "--json", corrections="all.csv", device="cpu").json
    assert (found["images"], found["judged"]) == (42, 36)
    assert all(row["split"] == Path(row["path"]).parts[-3] for row in rows_of("all.csv"))


def test_corrections_find_files_of_any_name(dccl, shapes, tiny):
    (shapes / "red/bar/000.png").rename(shapes / 'red/bar/back\\slash\n"line", é.png')
    dccl("cache", "build", dataset=shapes, views=0, **tiny)
    dccl("data", "audit", corrections="all.csv", device="cpu")
    before, after = (list_dataset(str(name), Path()) for name in (shapes, "all.csv"))
    assert sorted(after.paths) == sorted(before.paths)
