from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from featcache.datasets.index import Listing
from featcache.errors import DatasetError
from tests.training.authors import VALUES
from trainer.data.splits import LEAVE_ONE_OUT, OFFICIAL, Splits, domain_split
from trainer.models.scores import macro_f1

sizes = st.lists(st.integers(5, 200), min_size=2, max_size=5)
seeds = st.integers(0, 2**32 - 1)


def make_split(listing, protocol, held_out, seed, label_ratio=1):
    return Splits(listing, protocol, seed, label_ratio).holding_out(held_out)


def listing_of(counts, benchmark=None, parts=None):
    domain_ids = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return Listing(
        name="made-up",
        benchmark=benchmark,
        source=Path(),
        root=Path(),
        decoding="plain",
        domains=tuple("abcde"[: len(counts)]),
        classes=("x", "y", "z"),
        paths=[""] * len(domain_ids),
        domain_ids=domain_ids,
        labels=np.concatenate([np.arange(count) * 3 // count for count in counts]),
        parts=parts,
    )


@pytest.mark.parametrize("case", VALUES["split"])
def test_splits_are_the_authors(case):
    train, validation = domain_split(case["images"], case["seed"], case["domain_index"])
    assert len(validation) == case["validation_count"]
    assert validation[:6].tolist() == case["validation_first"]
    assert train[:6].tolist() == case["train_first"]


@given(sizes, seeds)
def test_sources_are_divided_and_the_held_out_domain_only_tests(counts, seed):
    listing = listing_of(counts)
    split = make_split(listing, LEAVE_ONE_OUT, "b", seed)
    sources = np.sort(np.concatenate(split.train + split.validation))
    assert sources.tolist() == np.flatnonzero(listing.domain_ids != 1).tolist()
    assert all(len(set(listing.domain_ids[rows])) == 1 for rows in split.train)
    assert split.test.tolist() == (counts[0] + domain_split(counts[1], seed, 1)[0]).tolist()


@given(sizes, seeds, st.floats(0.01, 0.99))
def test_a_label_ratio_keeps_the_first_of_each_class_and_at_least_one(counts, seed, ratio):
    listing = listing_of(counts)
    whole, thin = (make_split(listing, LEAVE_ONE_OUT, "a", seed, r) for r in (1, ratio))
    assert list(map(list, thin.validation)) == list(map(list, whole.validation))
    for before, after in zip(whole.train, thin.train, strict=True):
        for label in set(listing.labels[before]):
            rows = before[listing.labels[before] == label].tolist()
            kept = after[listing.labels[after] == label].tolist()
            assert kept == rows[: max(1, int(ratio * len(rows)))]


def test_a_label_ratio_says_how_many_classes_it_rescued():
    (warning,) = Splits(listing_of([30, 30]), LEAVE_ONE_OUT, 0, 0.01).warnings
    assert "3 of the classes" in warning


def test_sources_too_small_to_validate_are_refused():
    with pytest.raises(DatasetError, match="needs five"):
        make_split(listing_of([4, 30]), LEAVE_ONE_OUT, "b", 0)


@pytest.mark.parametrize(("benchmark", "groups"), [("Camelyon17", 2), ("iWildCam", 1)])
def test_official_splits_draw_by_hospital_but_not_by_camera(benchmark, groups):
    parts = np.array([0] * 9 + [3] + [1] * 5 + [2] * 5, np.int8)
    split = make_split(listing_of([5] * 4, benchmark, parts), OFFICIAL, "test", 0)
    assert len(split.train) == groups
    assert sorted(np.concatenate(split.train)) == list(range(9))
    assert split.validation[0].tolist() == list(range(10, 15))
    assert split.test.tolist() == list(range(15, 20))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 6)), min_size=1, max_size=40))
def test_macro_f1_is_over_the_true_classes(pairs):
    labels, predictions = np.array(pairs).T
    expected = f1_score(labels, predictions, average="macro", labels=np.unique(labels))
    assert macro_f1(labels, predictions) == pytest.approx(expected)
