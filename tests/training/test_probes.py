"""`dccl probe`: a run like any other, which runs no network."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from featcache.backbones.backbone import Backbone
from featcache.cache.reader import open_cache
from tests.pictures import write_dataset
from trainer.engine import linear


def test_each_domain_is_held_out_and_no_network_is_made(dccl, shared_cache, monkeypatch):
    monkeypatch.setattr(Backbone, "__init__", None)
    flags = {"cache": shared_cache, "device": "cpu", "split": "domainbed"}
    results = dccl("probe", "--json", **flags).json
    assert [one["test_domain"] for one in results] == ["blue", "green", "red"]
    for result in results:
        assert (result["algorithm"], result["steps"]) == ("probe", 0)
        best = max(result["penalties"], key=lambda tried: tried["val_accuracy"])
        assert (result["penalty"], result["val_accuracy"]) == (
            best["penalty"],
            best["val_accuracy"],
        )
        assert (Path(result["path"]) / "model.safetensors").stat().st_size < 100_000
    again = dccl("train", algorithm="probe", **flags)
    assert again.err.count("Already finished") == 3
    assert "frozen test_resnet" in again.out


@pytest.mark.parametrize("rows_at_once", [8192, 10])
def test_the_fit_is_logistic_regression(shared_cache, monkeypatch, rows_at_once):
    monkeypatch.setattr(linear, "_ROWS_AT_ONCE", rows_at_once)
    cache, rows, penalty = open_cache(shared_cache), np.arange(54), 0.1
    values, labels = cache.embeddings(rows).astype(np.float64), cache.index.labels
    standard = (values - values.mean(axis=0)) / (values - values.mean(axis=0)).std(ddof=1)
    obvious = LogisticRegression(C=1 / (2 * penalty * len(rows)), tol=1e-8).fit(standard, labels)

    examples = linear.Examples(cache.embeddings, cache.index, torch.device("cpu"))
    regression, classifier = linear.Regression(examples, rows), torch.nn.Linear(values.shape[1], 3)
    regression.fit(classifier, penalty)
    logits = regression.unstandardise(classifier)(torch.from_numpy(values).float())
    assert np.allclose(logits.softmax(1).detach(), obvious.predict_proba(standard), atol=0.005)


def test_one_domain_goes_from_a_build_to_predictions(dccl, tiny, tmp_path):
    photos = write_dataset(tmp_path / "all") / "red"
    assert "--views 0" in dccl("probe", dataset=photos, protocol="all-domains", fails=True).err
    dccl("cache", "build", dataset=photos, views=0, **tiny)
    (result,) = dccl("probe", "--json", protocol="all-domains", device="cpu").json
    answers = dccl("predict", result["path"], photos, "--json", device="cpu").json
    right = [one["label"] == Path(one["path"]).parent.name for one in answers]
    assert np.mean(right) > 0.7


@pytest.mark.parametrize("flag", [{"steps": 3}, {"lr": 0.1}, {"epochs": 2}, {"dropout": 0.5}])
def test_a_flag_of_tuning_is_refused(dccl, shared_cache, flag):
    error = dccl("train", cache=shared_cache, algorithm="probe", fails=True, **flag).err
    assert f"--{next(iter(flag))} would have no effect on probe" in error
