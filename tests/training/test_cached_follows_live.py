"""On Digits, with pre-trained weights. Accuracy alone could not show that the anchors work."""

from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import workload
from featcache.anchors.cached import CachedAnchors
from featcache.anchors.live import LiveAnchors
from featcache.cache.reader import open_cache
from featcache.datasets.sources import list_dataset

GT_FLOOR = 5 * np.log(0.1) / 2  # five taps that have not moved, at the starting variance


def pma(run):
    return np.array([line["losses"]["pma"] for line in run.metrics])


def drift(run):
    return np.array([line["losses"]["gt"] for line in run.metrics]) - GT_FLOOR


@pytest.mark.slow
def test_cached_pma_and_gt_follow_the_live_ones(dccl, train, monkeypatch):
    digits = workload.copy_sample(list_dataset("Digits", Path("data")).root, Path("sample"), 480)
    network = {"dataset": digits, "backbone": "resnet18", "image_size": 48, "precision": "fp32"}
    cache = dccl("cache", "build", "--json", views=2, device="cpu", **network).json["path"]
    flags = network | {"test_domain": "handwritten", "batch_size": 6, "steps": 14, "eval_every": 7}

    cached, live = train(cache=cache, **flags), train(cache=None, **flags)
    assert drift(live).min() > 0.5
    assert pma(cached) == pytest.approx(pma(live), rel=0.06)
    # Live runs that differ only in their views drift up to a third apart at this size.
    assert drift(cached) == pytest.approx(drift(live), rel=0.35)

    # Given the same views, only the sketch is left to differ.
    cpu = torch.device("cpu")
    monkeypatch.setattr(LiveAnchors, "fetch", CachedAnchors(open_cache(cache), cpu).fetch)
    paired = train(cache=None, out="paired", **flags)
    assert pma(cached) == pytest.approx(pma(paired), rel=0.002)
    assert drift(cached) == pytest.approx(drift(paired), rel=0.02)
