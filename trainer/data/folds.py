"""Cross-validation over groups: which classifier trains on an image, and which one scores it."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.index import Index
from featcache.stores.table import Rows
from trainer.data.splits import Split

FOLDS = 5
MOST_IMAGES = 5000  # above this, one validation split will do
NO_FOLD = -1  # of an image that always trains


@dataclass(frozen=True)
class Folds:
    """A classifier for each fold trains on the other folds. One more, the last, trains on all."""

    rows: Rows  # that train, sorted
    folds: NDArray[np.int64]  # of each of those
    validation: Rows  # that never train, and that the last classifier scores

    @classmethod
    def over(
        cls, index: Index, rows: Rows, groups: NDArray[np.integer], seed: int, must_train: Rows
    ) -> Self:
        """`groups` has a number for every row of the index."""
        rows = np.sort(rows)
        labels, of_rows = index.labels[rows], groups[rows]
        folds = np.full(len(rows), NO_FOLD)
        is_free = ~np.isin(of_rows, groups[must_train])
        folds[is_free] = _dealt(index, rows[is_free], of_rows[is_free], seed)
        # A class that lies in one fold could not be scored there, so its groups always train.
        is_anywhere = np.zeros((len(index.classes), FOLDS + 1), bool)
        is_anywhere[labels, folds] = True
        is_confined = is_anywhere.sum(axis=1)[labels] == 1
        folds[np.isin(of_rows, of_rows[is_confined])] = NO_FOLD
        return cls(rows, folds, rows[:0])

    @property
    def is_cross_validated(self) -> bool:
        return bool((self.folds != NO_FOLD).any())

    @property
    def classifiers(self) -> int:
        return FOLDS + 1 if self.is_cross_validated else 1

    @property
    def scored(self) -> Rows:
        return np.concatenate([self.rows[self.folds != NO_FOLD], self.validation])

    @property
    def scored_by(self) -> NDArray[np.int64]:
        """The classifier for each of `scored`."""
        last = np.full(len(self.validation), self.classifiers - 1)
        return np.concatenate([self.folds[self.folds != NO_FOLD], last])

    def only(self, places: NDArray[np.int64]) -> "Folds":
        """With these of its rows."""
        return Folds(self.rows[places], self.folds[places], self.validation)

    def weights(self, index: Index) -> NDArray[np.float32]:
        """Of each row in each classifier's loss, such that its classes weigh the same."""
        labels = index.labels[self.rows]
        weights = np.zeros((len(labels), self.classifiers), np.float32)
        for number in range(self.classifiers):
            trains = self.folds != number
            counts = np.bincount(labels[trains])
            weights[trains, number] = 1 / (counts[labels[trains]] * np.count_nonzero(counts))
        return weights


def folds_of(index: Index, split: Split, seed: int = 0, *, fit_all: bool = False) -> Folds:
    """Of a grouped split's source images. Only with `fit_all` may its validation images train."""
    assert split.groups is not None
    labelled, validation = (np.sort(np.concatenate(x)) for x in (split.labelled, split.validation))
    one_split = Folds(labelled, np.full(len(labelled), NO_FOLD), validation)
    if split.has_own_validation or len(labelled) + len(validation) > MOST_IMAGES:
        return one_split
    if not fit_all:
        folds = Folds.over(index, labelled, split.groups, seed, split.must_train)
        return Folds(folds.rows, folds.folds, validation)
    rows = np.concatenate([labelled, validation])
    folds = Folds.over(index, rows, split.groups, seed, split.must_train)
    return folds if folds.is_cross_validated else one_split


def _dealt(index: Index, rows: Rows, groups: NDArray[np.integer], seed: int) -> NDArray[np.int64]:
    """Each row's fold. A group goes where its rarest class has the fewest images so far."""
    labels, domains = index.labels[rows].tolist(), index.domain_ids[rows].tolist()
    sizes, salt = np.bincount(index.labels[rows]).tolist(), str(seed).encode()
    # By content, so that neither a file's name nor its place decides.
    keys = [
        (sizes[label], label, domain, hashlib.blake2b(salt + bytes(content)).digest())
        for label, domain, content in zip(labels, domains, index.files["hash"][rows], strict=True)
    ]
    members = defaultdict(list)
    for place in sorted(range(len(rows)), key=keys.__getitem__):
        members[groups[place]].append(place)
    folds = np.empty(len(rows), np.int64)
    counts, totals = [[0] * FOLDS for _ in sizes], [0] * FOLDS
    for places in members.values():
        _, _, fold = min(zip(counts[labels[places[0]]], totals, range(FOLDS), strict=True))
        folds[places] = fold
        totals[fold] += len(places)
        for place in places:
            counts[labels[place]][fold] += 1
    return folds
