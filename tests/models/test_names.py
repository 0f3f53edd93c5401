"""Classes, domains and files whose names look like something of ours."""

import os
from pathlib import Path

import pytest

from featcache.datasets.listings import Use
from featcache.datasets.sources import list_dataset
from tests.datasets.miniatures import folders, put, rows_of


def probe(dccl, tiny, dataset, *words):
    dccl("cache", "build", dataset=dataset, views=0, **tiny)
    return dccl("probe", "--json", *words, dataset=dataset).json[0]


def files_of(dataset):
    listing = list_dataset(str(dataset), Path(), use=Use.SCORE)
    return sorted((listing.root / path, *rest) for path, *rest in rows_of(listing))


def test_the_tables_that_we_write_read_back_the_same(dccl, tiny, tmp_path):
    classes = ("-1", "1", "'-1", "NA", "=a")
    root = folders(tmp_path / "=pets", ("+5", "null"), classes, images=2)
    for name in ("tab\there.png", "back\\slash.png", os.fsdecode(b"caf\xe9.png")):
        put(root, f"null/1/{name}")
    run = probe(dccl, tiny, root, "--test-domain", "null")["path"]
    dccl("evaluate", run, all_images=True, predictions="scored.csv")
    assert files_of("scored.csv") == files_of(root)
    assert ",'+5,'-1," in Path("scored.csv").read_text()

    Path("said.csv").write_text(dccl("predict", run, "=pets", top=2, format="csv").out)
    said = dccl("predict", run, "=pets", "--json").json
    assert [(path, label) for path, _, label in files_of("said.csv")] == sorted(
        (tmp_path / line["path"], line["label"]) for line in said
    )


@pytest.mark.parametrize("name", ["unknown", "Unknown"])
def test_a_class_called_unknown_is_not_the_answer_for_a_rejected_image(dccl, tiny, shapes, name):
    for folder in list(shapes.glob("*/bar")):
        folder.rename(folder.with_name(name))
    run = probe(dccl, tiny, shapes, "--protocol", "all-domains")["path"]
    outcome = dccl("predict", run, shapes, "--json", unknown=0.3, top=1)
    changed = {line["label"] for line in outcome.json if line["label"] != line["top"][0]["label"]}
    assert changed == {"(unknown)"}
    assert name in {line["label"] for line in outcome.json}
    assert "Warning" not in outcome.err


@pytest.mark.slow
def test_a_domain_with_a_plus_is_not_two_test_domains(dccl, tiny, tmp_path):
    root = folders(tmp_path / "pets", ("a", "a+b", "b", "c"))
    one = probe(dccl, tiny, root, "--train-domain", "c", "--test-domain", "a+b")
    both = ("--test-domain", "a", "--test-domain", "b")
    two = probe(dccl, tiny, root, "--train-domain", "c", *both)
    assert one["test_domain"] == two["test_domain"] == "a+b"  # which is in stored runs' names
    table = dccl("report", "runs", "--json").json["tables"][0]
    assert table["test_domains"] == ['c → "a"+"b"', "c → a+b"]
    assert len(table["rows"][0]["runs"]) == 2

    source_too = probe(dccl, tiny, root, *both)
    assert "warm start" not in dccl("evaluate", source_too["path"]).err
