"""Each layout, and each kind of awkward input, through `cache build` and `train`."""

import json
import os
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.datasets import miniatures
from tests.datasets.miniatures import LAYOUTS, folders, put


@pytest.fixture
def build(dccl, tiny):
    return lambda dataset, **flags: dccl(
        "cache", "build", "--json", dataset=dataset, **tiny, **flags
    )


@pytest.fixture
def train(dccl, brief):
    return lambda *words, **flags: dccl("train", "--use-cache", *words, **brief, **flags)


def only_result():
    [path] = Path("runs").glob("*/result.json")
    return json.loads(path.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("make", LAYOUTS)
def test_each_layout_builds_and_trains(build, train, tmp_path, make):
    benchmark, images = LAYOUTS[make]
    cache = build(make(tmp_path / "copy")).json
    assert cache["images"] == images

    is_wilds = benchmark in ("Camelyon17", "iWildCam")
    held_out = "test" if is_wilds else next(iter(cache["domains"]))
    train(**({} if is_wilds else {"test_domain": held_out}))
    result = only_result()
    assert (result["benchmark"], result["anchors"]) == (benchmark, "cache")
    assert result["test_domain"] == held_out
    assert result["protocol"] == ("official" if is_wilds else "leave-one-out")
    metrics = {"iWildCam": "macro_f1", None: "balanced_accuracy"}
    assert result["metric"] == metrics.get(benchmark, "accuracy")


@pytest.mark.slow
def test_camelyon17_also_leaves_any_hospital_out(build, train, tmp_path):
    build(miniatures.camelyon17(tmp_path / "copy"))
    [result] = train("--json", protocol="leave-one-out", test_domain="hospital_4").json
    assert (result["protocol"], result["test_domain"]) == ("leave-one-out", "hospital_4")


def test_a_benchmark_given_as_a_path_gets_its_settings(build, tmp_path):
    cache = build(miniatures.domain_net(tmp_path / "copy")).json
    assert (cache["views"], cache["probes"]) == (2, 1)


def test_an_absent_benchmark_is_met_with_the_download_command(build):
    assert "dccl data download DomainNet" in build("domainnet", fails=True).err


def test_the_cache_records_what_was_skipped(build, train, tmp_path):
    root = folders(tmp_path / "pets")
    put(root, "field/cat/00.jpg", b"")
    assert "--skip-unreadable" in build(root, fails=True).err
    cache = build(root, skip_unreadable=True).json
    assert (cache["images"], cache["skipped"]) == (12, ["field/cat/00.jpg"])
    assert "field, studio, not 'feild'" in train(test_domain="feild", fails=True).err
    train(test_domain="field")
    assert only_result()["test_domain"] == "field"


def test_names_stay_text_on_screen_and_in_every_file(dccl, build, train, tmp_path):
    domains, classes = ["=1+1", "[bold]it's"], ['<b>"x"', "[red]:cat:"]
    if sys.platform == "linux":
        classes.append(os.fsdecode(b"caf\xe9"))
    root = folders(tmp_path / "[blink] $(pets)", domains, classes)
    cache = build(root).json
    assert (list(cache["domains"]), cache["classes"]) == (domains, classes)
    for shown in (dccl("data", "check", root).out, dccl("cache", "info", cache["path"]).out):
        assert all(name in shown for name in [*domains, *classes[:2]])
    assert domains[1] in train(test_domain=domains[1]).out
    assert only_result()["test_domain"] == domains[1]
    [model] = Path("runs").glob("*/model.safetensors")
    with safe_open(model, "np") as file:
        assert json.dumps(classes) in "".join(file.metadata().values())


@pytest.mark.slow
def test_a_line_break_in_a_name_is_spelt_out(build, train, tmp_path):
    root = folders(tmp_path / "a\nNEXT", ["b\nNEXT", "field", "studio"], ["c\nNEXT", "dog"])
    for shown in (
        build(root, views=1),
        train("--test-domain", "field", "--test-domain", "studio"),
        train(test_domain="b NEXT?", fails=True),
        train(unlabelled="c NEXT", fails=True),
    ):
        assert r"\nNEXT" in shown.out + shown.err
        assert "\nNEXT" not in shown.out + shown.err
