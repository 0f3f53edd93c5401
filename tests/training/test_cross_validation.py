"""Probes on a user's own images: folds over groups, rare classes, and the model to deploy."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from featcache.cache.reader import open_cache
from featcache.datasets.index import FILE_FACTS, Index
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.data import folds as folding
from trainer.data.folds import FOLDS, NO_FOLD, Folds
from trainer.engine.linear import Examples, balanced_probe, fit_folds, fold_logits
from trainer.engine.probe import fitted_probe
from trainer.models.loader import load_model
from trainer.models.out_of_fold import OutOfFold
from trainer.models.scores import balanced_accuracy, worst_class
from trainer.models.settings import UseSettings

CPU, NONE = torch.device("cpu"), np.arange(0)
DEPLOY = {"protocol": "all-domains", "device": "cpu"}


def index_of(labels):
    files = np.zeros(len(labels), FILE_FACTS)
    files["hash"] = np.random.default_rng(0).integers(0, 256, (len(labels), 16))
    classes, labels = tuple(map(str, range(max(labels) + 1))), np.array(labels, np.int32)
    paths, here = [f"{row}.png" for row in range(len(labels))], Path()
    listing = ("made", None, here, here, "viewer", ("site",), classes, paths, 0 * labels, labels)
    return Index(*listing, files=files)


def model_of(result):
    return load_model(Path(result["path"]), UseSettings(device="cpu"))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), min_size=2, max_size=60))
def test_folds_keep_groups_whole_and_score_only_classes_that_train(images):
    labels, groups = map(np.array, zip(*images, strict=True))
    index, rows = index_of(labels), np.arange(len(images))
    folds = Folds.over(index, rows, groups, 0, must_train=rows[:1])
    assert all(len(set(folds.folds[groups == group])) == 1 for group in groups)
    assert folds.folds[0] == NO_FOLD
    for fold in range(FOLDS):
        assert set(labels[folds.folds == fold]) <= set(labels[folds.folds != fold])
    order = np.random.default_rng(0).permutation(rows)
    moved = replace(index, labels=index.labels[order], files=index.files[order])
    again = Folds.over(moved, rows, groups[order], 0, np.flatnonzero(order == 0))
    assert (again.folds == folds.folds[order]).all()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=40))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_balanced_accuracy_and_the_worst_class_are_sklearns(pairs):
    from sklearn.metrics import balanced_accuracy_score, recall_score  # a borrowed GPU may lack it

    labels, predictions = map(np.array, zip(*pairs, strict=True))
    expected = balanced_accuracy_score(labels, predictions)
    assert balanced_accuracy(labels, predictions) == pytest.approx(expected)
    recalls = recall_score(labels, predictions, labels=np.unique(labels), average=None)
    assert worst_class(labels, predictions, "abcd")["recall"] == pytest.approx(recalls.min())


def test_each_fold_is_a_balanced_logistic_regression_on_the_others():
    from sklearn.linear_model import LogisticRegression

    labels, rows = np.repeat([0, 1, 2], [40, 30, 5]), np.arange(75)
    values = np.random.default_rng(0).normal(size=(75, 6)) + np.eye(6)[labels]
    examples = Examples(values.__getitem__, index_of(labels), CPU)
    folds = Folds.over(examples.index, rows, rows, 0, NONE)
    assert sorted(folds.folds[labels == 2]) == list(range(FOLDS))
    stacked, _, _ = fit_folds(examples, folds, [0.1])
    ours = fold_logits(examples, stacked, rows, folds.folds).softmax(1).numpy()
    centred = values - values.mean(axis=0)
    standard = centred / centred.std(ddof=1)
    for is_out in folds.folds == np.arange(FOLDS)[:, None]:
        obvious = LogisticRegression(C=1 / (0.2 * (~is_out).sum()), class_weight="balanced")
        obvious.fit(standard[~is_out], labels[~is_out])
        assert np.allclose(ours[is_out], obvious.predict_proba(standard[is_out]), atol=0.01)


def test_a_rare_class_is_found_beside_a_class_of_one_image():
    labels = np.repeat([0, 1, 2, 3, 2], [90, 90, 9, 1, 50])
    values = np.random.default_rng(0).normal(size=(240, 32)) + 4 * np.eye(32)[labels]
    examples, rows = Examples(values.__getitem__, index_of(labels), CPU), np.arange(190)
    folds = Folds.over(examples.index, rows, np.arange(240), 0, NONE)
    fitted = balanced_probe(examples, folds)
    assert set(labels[folds.scored]) == {0, 1, 2}
    assert examples.score(fitted.classifier, np.arange(190, 240)).accuracy > 0.8
    assert examples.score(fitted.classifier, np.array([189])).accuracy == 1


def test_the_probe_to_deploy_has_all_photos_and_keeps_honest_answers(dccl, shapes, tiny):
    (shapes / "red/lone").mkdir()
    shutil.move(shapes / "red/bar/000.png", shapes / "red/lone")
    dccl("cache", "build", dataset=shapes, views=0, **tiny)
    table = dccl("probe", **DEPLOY).out
    (result,) = dccl("probe", "--json", **DEPLOY).json
    model, index = model_of(result), open_cache(Path(result["cache"]["path"])).index
    assert model.seen.hashes == set(map(bytes, index.files["hash"]))
    assert (result["folds"], result["unscored_classes"]) == (FOLDS, ["lone"])
    kept = OutOfFold.of(model)
    rows = np.flatnonzero(kept.has(index))
    labels, predictions = index.labels[rows], kept.answers(index, rows).logits.argmax(1).numpy()
    assert len(rows) == result["val_images"] == 53
    assert result["val_balanced_accuracy"] == balanced_accuracy(labels, predictions)
    worst = worst_class(labels, predictions, index.classes)
    assert result["val_worst_class"] == worst
    best = min(result["penalties"], key=lambda tried: tried["val_balanced_loss"])
    assert result["penalty"] == best["penalty"]
    assert f"{worst['name']} {100 * worst['recall']:.1f}" in table
    assert "could not score 1 class" in table
    evaluation = dccl("evaluate", result["path"], "--json", device="cpu").json
    assert evaluation["balanced_accuracy"] == result["val_balanced_accuracy"]


def test_dropped_labels_and_held_out_images_do_not_train(dccl, shared_cache):
    flags = {"cache": shared_cache, "test_domain": "red", "label_ratio": 0.5, "device": "cpu"}
    (spec,) = resolve(TrainSettings(algorithm="probe", **flags))
    (result,) = dccl("probe", "--json", **flags).json
    labelled = np.concatenate(spec.split.labelled)
    assert model_of(result).seen.hashes == set(map(bytes, spec.index.files["hash"][labelled]))
    asked = set()
    fitted_probe(spec, lambda rows: asked.update(rows.tolist()) or spec.cache.embeddings(rows))
    assert asked == {*labelled, *np.concatenate(spec.split.validation)}


@pytest.mark.cuda
def test_folds_on_a_gpu_give_what_a_cpu_does(dccl, shared_cache):
    flags = {"cache": shared_cache, "test_domain": "red", "label_ratio": 0.8}
    on_cpu, on_gpu = (
        dccl("probe", "--json", device=device, out=device, **flags).json[0]["penalties"][0]
        for device in ("cpu", "cuda")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.01)
    assert dccl("data", "audit", "--json", cache=shared_cache, device="cuda").json["judged"] == 54


def test_large_data_takes_one_validation_split(dccl, shared_cache, monkeypatch):
    monkeypatch.setattr(folding, "MOST_IMAGES", 53)
    (result,) = dccl("probe", "--json", cache=shared_cache, **DEPLOY).json
    assert "folds" not in result
    assert len(model_of(result).seen.hashes) + result["val_images"] == 54


def test_a_users_own_split_is_obeyed_shown_and_reported(dccl, shapes, tiny):
    parts = ["train"] * 4 + ["valid", "test"]
    lines = [
        f"{path},{path.parts[-3]},{path.parts[-2]},{parts[int(path.stem)]}"
        for path in shapes.glob("*/*/*.png")
    ]
    Path("own.csv").write_text("\n".join(["path,domain,label,split", *lines]))
    dccl("cache", "build", dataset="own.csv", views=0, **tiny)
    (result,) = dccl("probe", "--json", **DEPLOY).json
    assert "folds" not in result
    assert result["val_images"] == 9
    assert "test %" in dccl("probe", **DEPLOY).out
    assert "sources' test %" in dccl("probe", test_domain="red", device="cpu").out
    tables = {table["protocol"]: table for table in dccl("report", "--json").json["tables"]}
    summary = tables["all-domains"]["rows"][0]["summary"]
    assert summary["accuracy"]["mean"] == result["test_accuracy"]
    assert summary["worst class"]["classes"] == [result["test_worst_class"]["name"]]


@pytest.mark.parametrize("ensemble", [[], ["--ensemble"]])
def test_a_soup_of_probes_validates_out_of_fold(dccl, shared_cache, ensemble):
    flags = {"cache": shared_cache, **DEPLOY}
    runs = [dccl("probe", "--json", label_ratio=ratio, **flags).json[0] for ratio in (1, 0.5)]
    words = [*(run["path"] for run in runs), "--uniform", "--json", *ensemble]
    soup = dccl("soup", *words, out="soup", device="cpu").json
    index, kept = open_cache(shared_cache).index, OutOfFold.of(model_of(soup))
    rows = np.flatnonzero(kept.has(index))
    first = OutOfFold.of(model_of(runs[0])).answers(index, rows).logits.argmax(1).numpy()
    assert soup["runs"][0]["val_balanced_accuracy"] == balanced_accuracy(index.labels[rows], first)


@pytest.mark.slow
def test_tables_show_classes_and_mark_a_domain_that_the_start_saw(dccl, shared_cache):
    flags = {"cache": shared_cache, "device": "cpu"}
    results = dccl("probe", "--json", **flags).json
    dccl("probe", split="domainbed", **flags)
    file = Path(results[2]["path"], "result.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"seen_test_domains": ["red"]}))
    marked, plain = (f"{100 * results[n]['test_accuracy']:.1f}" for n in (2, 0))
    lines = {
        line.split()[0]: line for line in dccl("probe", **flags).out.split("\n") if line.strip()
    }
    assert f"{marked}†" in lines["red"]
    assert "†" in lines["mean"]
    assert "†" not in lines["blue"]

    grouped, domainbed = (table["rows"][0] for table in dccl("report", "--json").json["tables"])
    assert list(domainbed["summary"]) == ["mean"]
    assert [name for name, cell in grouped["domains"].items() if len(cell) > 3] == ["red"]
    balanced = np.mean([result["test_balanced_accuracy"] for result in results])
    assert grouped["summary"]["balanced accuracy"]["mean"] == pytest.approx(balanced)
    _, worst = min(
        (r["test_worst_class"]["recall"], r["test_worst_class"]["name"]) for r in results
    )
    for name in ("table", "markdown", "html", "latex", "csv"):
        text = dccl("report", format=name).out.replace(r"\dag{}", "†")
        assert "† may be too high" in text
        assert f"class {worst}" in text if name == "csv" else f"on {worst}" in text
        assert name == "csv" or f"{marked}†" in text
        assert plain in text


@pytest.mark.slow
def test_an_ensemble_of_probes_is_validated_on_all_that_each_was(dccl, shared_cache):
    (first,) = dccl("probe", "--json", cache=shared_cache, **DEPLOY).json
    twin = shutil.copytree(first["path"], "twin")
    made = dccl("soup", first["path"], twin, "--json", ensemble=True, device="cpu").json
    for key in ("val_images", "val_accuracy", "val_balanced_accuracy", "val_worst_class"):
        assert made[key] == first[key]
    found = dccl("evaluate", "soup", "--json", device="cpu").json
    assert (found["images"], found["accuracy"]) == (54, first["val_accuracy"])
