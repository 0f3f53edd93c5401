from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from featcache import progress
from featcache.datasets import digits
from featcache.datasets.indexer import index_dataset
from featcache.datasets.sources import find_dataset, list_dataset


@pytest.fixture(autouse=True)
def few_images(monkeypatch):
    monkeypatch.setattr(digits, "DIGITS_A_CLASS", 3)


@pytest.mark.slow
def test_digits_is_made_on_first_use_and_the_same_each_time(tmp_path):
    assert find_dataset("Digits", tmp_path / "a") is None
    first, second = (index_dataset(list_dataset("digits", tmp_path / name)) for name in "ab")
    assert first.name == "Digits"
    assert first.domains == ("handwritten", "outlined", "photographs", "printed")
    assert (first.class_counts() == 3).all()
    assert len(np.unique(first.files["hash"], axis=0)) == 120
    assert first.fingerprint == second.fingerprint


def test_the_handwritten_domain_is_the_real_scans_under_their_labels(tmp_path):
    listing = list_dataset("Digits", tmp_path)
    scans = load_digits()
    for row in np.flatnonzero(listing.domain_ids == 0):
        shrunk = Image.open(listing.root / listing.paths[row]).resize((8, 8), Image.Resampling.BOX)
        ink = (255 - np.array(shrunk, float).ravel()) * 16 / 255
        assert scans.target[np.abs(scans.data - ink).sum(axis=1).argmin()] == listing.labels[row]


def test_an_interrupted_making_leaves_nothing(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with progress.shown_by(lambda *_: nullcontext(interrupt)), pytest.raises(KeyboardInterrupt):
        list_dataset("Digits", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_whoever_finishes_second_keeps_the_first_copy(tmp_path):
    for _ in range(2):
        digits.make_digits(tmp_path / "Digits")
    assert [path.name for path in tmp_path.iterdir()] == ["Digits"]
