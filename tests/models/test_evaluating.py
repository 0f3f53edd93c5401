"""What `evaluate` leaves out, and what it says of each class."""

import csv
import html
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import precision_score, recall_score

from tests.models.loading import load
from trainer.models.class_scores import by_class, interval
from trainer.models.files import read_file, write_file


def add_photos(root, count, seed, domains=("a", "b", "c")):
    """Random patches, so that no two are near-identical. A class has a channel of its own."""
    rng, files = np.random.default_rng(seed), []
    for domain in domains:
        for channel, name in enumerate(("cat", "dog")):
            (root / domain / name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                patches = rng.integers(0, 200, (6, 6, 3), np.uint8)
                patches[..., channel] += 50
                files.append(root / domain / name / f"{seed}-{number}.png")
                Image.fromarray(patches).resize((36, 36)).save(files[-1])
    return files


def scored(dccl, model, **flags):
    found = dccl("evaluate", model, "--json", predictions="scored.csv", **flags).json
    with Path("scored.csv").open() as file:
        return found, {Path(line["path"]) for line in csv.DictReader(file)}


@pytest.fixture
def photos(tmp_path):
    add_photos(tmp_path / "photos", 6, seed=0)
    return tmp_path / "photos"


def test_wilsons_interval_by_hand_and_over_bursts():
    is_right = np.arange(10) < 8
    assert interval(is_right, np.arange(10)) == pytest.approx([0.4902, 0.9433], abs=1e-4)
    bursts = interval(is_right.repeat(4), np.arange(10).repeat(4))
    assert bursts == interval(is_right, np.arange(10))


@given(st.integers(0, 1000), st.integers(1, 30))
def test_each_classs_figures_are_scikit_learns(seed, count):
    labels, predictions, groups = np.random.default_rng(seed).integers(0, 4, (3, count))
    found = by_class(list("abcd"), labels, predictions, groups, np.zeros(count, bool))
    options = {"labels": np.unique(labels), "average": None, "zero_division": np.nan}
    for name, score in {"recall": recall_score, "precision": precision_score}.items():
        expected = score(labels, predictions, **options)
        for scores, share in zip(found.values(), expected, strict=True):
            assert scores[name] == (None if np.isnan(share) else pytest.approx(share))
            if scores[name] is not None:
                low, high = scores[f"{name}_interval"]
                assert low <= scores[name] <= high


@pytest.mark.slow
def test_no_model_is_scored_on_what_it_trained_on_after_the_dataset_grew(dccl, photos, tiny, brief):
    cache = dccl("cache", "build", "--json", dataset=photos, views=1, **tiny).json["path"]
    flags = brief | {"cache": cache, "test_domain": "c", "algorithm": "erm"}
    run, other = (dccl("train", "--json", lr=lr, **flags).json[0] for lr in (1e-3, 2e-3))
    dccl("soup", run["path"], other["path"], uniform=True)
    dccl("export", run["path"], "exported")
    before, tests = scored(dccl, run["path"])
    assert before["balanced_accuracy"] == run["test_balanced_accuracy"]
    assert scored(dccl, "exported", dataset=photos)[1] == tests == set(photos.glob("c/*/*"))
    validation = set().union(*(scored(dccl, run["path"], domain=name)[1] for name in "ab"))
    trained = sorted(set(photos.glob("*/*/*")) - tests - validation)

    fresh = add_photos(photos, 1, seed=1)
    shutil.copy(trained[0], photos / "c" / "cat" / "copy.png")
    Image.open(trained[1]).point(lambda level: level + 2).save(trained[1].with_name("frame.png"))
    trained[2].rename(trained[2].with_name("renamed.png"))
    assert "The dataset has gained" in dccl("evaluate", run["path"]).out
    shutil.rmtree(cache)
    after, files = scored(dccl, run["path"])
    assert (files, after["confusion"]) == (tests, before["confusion"])
    assert (after["dataset_changed"], after["new_images"]) == (True, len(fresh) + 1)
    assert scored(dccl, "soup")[1] == tests

    for model in (run["path"], "soup", "exported"):
        found, files = scored(dccl, model, dataset=photos)
        assert files == {*tests, *validation, *fresh}
        assert (found["left_out"], found["left_out_related"]) == (len(trained) + 2, 1)
        counts = {role: scores["images"] for role, scores in found["by_role"].items()}
        assert counts == {"test": 12, "fresh": 6, "validation": len(validation)}


def test_figures_with_trained_images_are_marked(dccl, learnt):
    assert "*" not in dccl("evaluate", learnt["path"]).out
    found = dccl("evaluate", learnt["path"], "--json", all_images=True).json
    assert found["trained_on"] >= len(load(learnt["path"]).seen.hashes)
    assert found["left_out"] == found["by_domain"]["red"]["trained_on"] == 0
    said = dccl("evaluate", learnt["path"], all_images=True, out="page.html").out
    for text in (said, Path("page.html").read_text()):
        assert f"accuracy {100 * found['accuracy']:.1f}%*" in text
        assert "* Too high" in text
    lines = {line.split()[0]: line for line in said.splitlines() if line.strip()}
    assert ("*" in lines["blue"], "*" in lines["red"]) == (True, False)


def test_nothing_left_to_score_is_an_error(dccl, learnt, source):
    _, validation = scored(dccl, learnt["path"], domain="blue")
    Path("mine/bar").mkdir(parents=True)
    shutil.copy(min(set(source.glob("blue/bar/*")) - validation), "mine/bar/renamed.png")
    refused = dccl("evaluate", learnt["path"], dataset="mine", fails=True)
    assert "No image is left to score" in refused.err


def test_a_class_without_images_is_named_and_unlabelled_is_none(dccl, learnt, source):
    site = shutil.copytree(source / "red", Path("site"))
    (site / "post").rename(site / "Unlabeled")
    found = dccl("evaluate", learnt["path"], "--json", dataset=site).json
    assert (found["images"], found["unknown"], found["unscored_classes"]) == (12, None, ["post"])
    assert found["estimated_accuracy"] is None
    true, said = np.nonzero(found["confusion"])
    weights = np.array(found["confusion"])[true, said]
    expected = recall_score(true, said, labels=[0, 1], average="macro", sample_weight=weights)
    assert found["balanced_accuracy"] == pytest.approx(expected)
    assert found["worst_class"]["recall"] == min(c["recall"] for c in found["by_class"].values())
    out = dccl("evaluate", learnt["path"], dataset=site, out="page.html").out
    for text in (out, html.unescape(Path("page.html").read_text())):
        assert "Not scored, for lack of an unseen image: post." in text
        assert "precision %" in text


@pytest.mark.slow
def test_a_probe_fitted_to_all_photos_shows_its_cross_validation(dccl, photos, tiny):
    dccl("cache", "build", dataset=photos, views=0, **tiny)
    (held_out,) = dccl("probe", "--json", dataset=photos, test_domain="c").json
    found = dccl("evaluate", held_out["path"], "--json").json
    assert found["balanced_accuracy"] == held_out["test_balanced_accuracy"]
    expected = pytest.approx(held_out["calibration"]["test_error_after"], abs=1e-6)
    assert found["calibration"]["error_after"] == expected

    (run,) = dccl("probe", "--json", dataset=photos, protocol="all-domains").json
    dccl("export", run["path"], "exported")
    assert "No image is left" in dccl("evaluate", "exported", dataset=photos, fails=True).err
    for seed in (1, 2):
        found = dccl("evaluate", run["path"], "--json").json
        assert (found["part"], found["images"], found["trained_on"]) == ("cross-validated", 36, 0)
        assert found["balanced_accuracy"] == run["val_balanced_accuracy"]
        add_photos(photos, 1, seed)
    found, files = scored(dccl, run["path"], dataset=photos)
    assert (files, found["left_out"]) == (set(photos.glob("*/*/[12]-*")), 36)


@pytest.mark.slow
def test_a_trained_patients_new_rows_are_left_out(dccl, photos, tiny):
    def write(name, rows):
        lines = [f"{file},{site},{file.parent.name},{case}" for file, site, case in rows]
        Path(name).write_text("\n".join(["path,domain,label,case", *lines]))

    old = [(file, "a", number) for number, file in enumerate(sorted(photos.glob("a/*/*")))]
    write("cases.csv", old)
    dccl("cache", "build", dataset="cases.csv", views=0, **tiny)
    flags = {"dataset": "cases.csv", "protocol": "all-domains", "group_by": "case"}
    (run,) = dccl("probe", "--json", **flags).json
    dccl("export", run["path"], "exported")
    again, new, elsewhere = sorted(photos.glob("b/cat/*"))[:3]
    write("grown.csv", [*old, (again, "a", 0), (new, "a", 99)])
    assert scored(dccl, "exported", dataset="grown.csv")[1] == {new}
    write("later.csv", [(again, "a", 0), (new, "a", 99), (elsewhere, "b", 1)])
    assert scored(dccl, run["path"], dataset="later.csv")[1] == {new, elsewhere}
    visits = [f"photos/b/cat/{file.name},cat,{case}" for file, case in ((again, 0), (new, 99))]
    Path("visits.csv").write_text("\n".join(["path,label,case", *visits]))
    assert scored(dccl, run["path"], dataset="visits.csv")[1] == {new}


@pytest.mark.slow
def test_a_domain_that_the_start_knew_by_name_is_marked(dccl, photos, tiny, brief):
    add_photos(Path("earlier"), 3, seed=1)
    flags = brief | {"algorithm": "erm"}
    (start,) = dccl("train", "--json", dataset="earlier", test_domain="a", **flags | tiny).json
    (run,) = dccl(
        "train", "--json", dataset=photos, test_domain="c", init=start["path"], **flags
    ).json
    dccl("export", run["path"], "exported")
    said = dccl("evaluate", "exported", dataset=photos, out="page.html").out
    for text in (said, Path("page.html").read_text()):
        assert "%†" in text
        assert "may have trained on c." in text
    assert "†" not in dccl("evaluate", run["path"], domain="a").out


def mark_as_seen(result, names):
    file = Path(result["path"], "result.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"seen_test_domains": names}))


@pytest.mark.slow
def test_a_doubtful_score_is_marked_by_status_soup_and_rerun(dccl, shared_cache):
    flags = {"cache": shared_cache, "test_domain": "red", "device": "cpu"}
    runs = [dccl("probe", "--json", label_ratio=ratio, **flags).json[0] for ratio in (1, 0.5)]
    paths = [run["path"] for run in runs]
    assert "†" not in dccl("status").out
    mark_as_seen(runs[0], ["red"])
    status, rerun = dccl("status").out, dccl("rerun", paths[0]).out
    soup = dccl("soup", *paths, uniform=True, device="cpu").out
    made = json.loads(Path("soup/soup.json").read_text())
    assert f"{100 * runs[0]['test_accuracy']:.1f}†" in status
    assert f"{100 * runs[0]['test_balanced_accuracy']:.1f}†" in rerun
    assert f"{100 * made['test_balanced_accuracy']:.1f}†" in soup
    assert f"accuracy {100 * made['test_accuracy']:.1f}%†, worst class" in soup
    assert all("† may be too high" in text for text in (status, rerun, soup))
    assert all("balanced test %" in text for text in (rerun, soup))


@pytest.mark.slow
def test_a_doubtful_test_part_is_marked_in_each_of_its_domains(dccl, photos, tiny):
    lines = [
        f"{file},{file.parts[-3]},{file.parts[-2]},{'test' if file.stem == '0-0' else 'train'}"
        for file in photos.glob("*/*/*")
    ]
    Path("own.csv").write_text("\n".join(["path,domain,label,split", *lines]))
    dccl("cache", "build", dataset="own.csv", views=0, **tiny)
    (run,) = dccl("probe", "--json", protocol="all-domains", device="cpu").json
    mark_as_seen(run, [run["test_domain"]])
    said = dccl("evaluate", run["path"]).out
    assert "may have trained on a, b, c." in said
    assert "†" in next(line for line in said.splitlines() if line.split()[:1] == ["b"])


def test_validation_images_that_a_model_cannot_tell_are_not_called_fresh(dccl, learnt, source):
    dccl("export", learnt["path"], "old")
    assert "validation" in scored(dccl, "old", dataset=source / "blue")[0]["by_role"]
    description, tensors = read_file(Path("old/model.safetensors"))
    del description["seen"]["validated"], description["seen"]["tested"]
    write_file(Path("old/model.safetensors"), tensors, description)
    assert scored(dccl, "old", dataset=source / "blue")[0]["by_role"] == {}
