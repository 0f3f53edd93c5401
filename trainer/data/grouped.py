"""The split of a user's own images: by groups, and by the user's marks where there are any.

A group validates by a draw of its own, which no other group changes. Only a class that would not
train, or not validate, overrules a draw.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.groups import Groups, content_keys
from featcache.datasets.index import Index
from featcache.datasets.own_split import TEST, VALIDATION
from featcache.errors import DatasetError, one_line
from featcache.stores.table import Rows
from featcache.text import counted
from trainer.data.labels import NO_LABEL
from trainer.data.splits import VALIDATION_SHARE, Holdout, Split
from trainer.recipe import seed_hash

Mask = NDArray[np.bool_]


class GroupedSplits:
    """`trained` holds the hashes of files that a model has trained on. Their groups never validate.

    With `semi_supervised`, the rows that have no label, or lose it to the ratio, train too.
    """

    def __init__(
        self,
        index: Index,
        groups: Groups,
        marks: NDArray[np.int8],
        seed: int,
        label_ratio: float = 1,
        semi_supervised: bool = False,
        trained: frozenset[bytes] = frozenset(),
    ) -> None:
        self._index, self._groups, self._marks = index, groups.numbers, marks
        self._label_ratio, self._semi_supervised = label_ratio, semi_supervised
        self._has_label = index.labels != NO_LABEL
        self._draws = _uniform(groups.keys, seed_hash(seed, "validation"))
        self._row_draws = _uniform(content_keys(index), seed_hash(seed, "labels"))
        self._shuffled = np.lexsort((self._row_draws, index.domain_ids))
        self._was_trained = self._whole_groups(
            np.array([bytes(content) in trained for content in index.files["hash"]])
        )
        self.warnings = groups.warnings

    def of(self, holdout: Holdout) -> Split:
        has_label = self._has_label
        is_held_out = self._in_domains(holdout.held_out)
        is_source = self._in_domains(holdout.sources) if holdout.sources else ~is_held_out
        is_marked = self._marks == TEST
        is_copy = self._whole_groups(is_marked | (is_held_out & has_label))
        left_out = is_source & ~is_marked & is_copy
        usable = is_source & ~is_copy
        trains, validates = self._divided(usable)
        left_out |= usable & ~trains & ~validates & self._is_own_validation(usable) & has_label

        own_test = np.flatnonzero(is_source & is_marked & has_label)
        tests = {
            name: np.flatnonzero(self._in_domains((name,)) & has_label) for name in holdout.held_out
        }
        if untestable := [name for name, rows in tests.items() if not len(rows)]:
            raise DatasetError(f"{one_line(untestable[0])} has no labelled image to test on.")
        keeps_label = self._keeping_labels(trains & has_label)
        if not (keeps_label.any() and validates.any()):
            raise self._too_few(holdout, bool(keeps_label.any()), usable, int(left_out.sum()))
        train = self._by_domain(trains if self._semi_supervised else keeps_label)
        return Split(
            train=list(train.values()),
            # As one, or a source with a single image there would weigh as much as any other.
            validation=[np.flatnonzero(validates)],
            test=np.concatenate(list(tests.values())) if tests else own_test,
            sources=tuple(train),
            held_out={name: self._in_and_out(rows, is_held_out) for name, rows in tests.items()},
            labelled=[rows[keeps_label[rows]] for rows in train.values()],
            groups=self._groups,
            whole_tests=tests,
            source_test=own_test if tests else own_test[:0],
            left_out=np.flatnonzero(left_out),
            must_train=np.flatnonzero(trains & self._was_trained),
            has_own_validation=self._is_own_validation(usable),
        )

    def _is_own_validation(self, usable: Mask) -> bool:
        return bool((usable & self._has_label & (self._marks == VALIDATION)).any())

    def _divided(self, usable: Mask) -> tuple[Mask, Mask]:
        """Which of these rows train, and which validate. No group does both."""
        labelled = usable & self._has_label
        is_marked = (self._marks == VALIDATION) & ~self._was_trained
        if self._is_own_validation(usable):
            validates = labelled & is_marked
        else:
            validates = labelled & self._drawn(np.flatnonzero(labelled))[self._groups]
        return usable & ~is_marked & ~self._whole_groups(validates), validates

    def _drawn(self, rows: Rows) -> Mask:
        """For each group, whether it validates."""
        index, draws, groups = self._index, self._draws, self._groups[rows]
        is_free = np.ones(len(draws), bool)
        is_free[self._groups[self._was_trained]] = False
        validates = is_free & (draws < VALIDATION_SHARE)

        # Each class must train, and so must each source. Here both are numbered as needs.
        classes = len(index.classes)
        needs = np.concatenate([index.labels[rows], classes + index.domain_ids[rows]])
        pairs = np.unique(needs.astype(np.int64) * len(draws) + np.tile(groups, 2))
        needs, members = np.divmod(pairs, len(draws))
        present, starts = np.unique(needs, return_index=True)
        members_of = dict(zip(present.tolist(), _runs(members, starts), strict=True))
        untrained = np.bincount(needs, weights=~validates[members])[present] == 0
        for need in present[untrained].tolist():
            own = members_of[need]
            if validates[own].all():  # unless an earlier need has mended it
                validates[own[draws[own].argmax()]] = False

        for need, own in members_of.items():
            if need >= classes or len(own) < 2 or validates[own].any():
                continue
            training = np.bincount(needs, weights=~validates[members])
            may_go = is_free.copy()
            may_go[members[training[needs] < 2]] = False
            if len(free := own[may_go[own]]):
                validates[free[draws[free].argmin()]] = True
        return validates

    def _in_and_out(self, rows: Rows, is_held_out: Mask) -> tuple[Rows, Rows]:
        """Rules of selection read these, so they lack marked tests and other tests' groups."""
        is_own = np.zeros(len(self._index), bool)
        is_own[rows] = True
        is_other = is_held_out & self._has_label & ~is_own
        usable = is_own & ~self._whole_groups(is_other | (self._marks == TEST))
        trains, validates = self._divided(usable)
        if not trains.any():
            return rows, rows[:0]
        return np.flatnonzero(trains), np.flatnonzero(validates & self._never_dropped())

    def _never_dropped(self) -> Mask:
        """The rows whose labels a run may read, where their domain is a source."""
        validates: Mask
        if self._is_own_validation(self._has_label):
            validates = self._marks == VALIDATION
        else:
            validates = self._draws[self._groups] < VALIDATION_SHARE
        keeps_label: Mask = self._row_draws < self._label_ratio
        return (validates & ~self._was_trained) | keeps_label

    def _keeping_labels(self, labelled: Mask) -> Mask:
        """Each image by its own draw, but a class keeps at least one in each domain."""
        if self._label_ratio == 1:
            return labelled
        index, rows = self._index, self._shuffled[labelled[self._shuffled]]
        cells = index.domain_ids[rows].astype(np.int64) * len(index.classes) + index.labels[rows]
        keeps = labelled & (self._row_draws < self._label_ratio)
        keeps[rows[np.unique(cells, return_index=True)[1]]] = True
        return keeps

    def _by_domain(self, chosen: Mask) -> dict[str, Rows]:
        rows = self._shuffled[chosen[self._shuffled]]
        numbers, starts = np.unique(self._index.domain_ids[rows], return_index=True)
        names = [self._index.domains[number] for number in numbers]
        return dict(zip(names, _runs(rows, starts), strict=True))

    def _in_domains(self, names: tuple[str, ...]) -> Mask:
        return np.isin(self._index.domain_ids, [self._index.domains.index(name) for name in names])

    def _whole_groups(self, chosen: Mask) -> Mask:
        is_chosen = np.zeros(len(self._draws), bool)
        is_chosen[self._groups[chosen]] = True
        return is_chosen[self._groups]

    def _too_few(
        self, holdout: Holdout, can_train: bool, usable: Mask, copies: int
    ) -> DatasetError:
        use = "validate" if can_train else "train"
        what = f"{one_line(self._index.name)} has no image left to {use} on"
        if holdout.held_out:
            what += f" with {one_line(holdout.name)} held out"
        if can_train and (usable & self._was_trained).any():
            return DatasetError(
                f"{what}: the model that this run starts from has trained on them, or on others of "
                "their groups. Add new labelled photos, or start from pre-trained weights."
            )
        why = "Some class needs two groups of images" if can_train else "Add labelled images"
        lost = (
            f"; {counted(copies, 'image')} of the groups of test images cannot be used"
            if copies
            else ""
        )
        return DatasetError(
            f"{what}{lost}. {why}. A group is copies, near-identical frames, or the rows of one "
            "group, patient or subject, and --group-by names another column."
        )


def _runs(values: Rows, starts: Rows) -> list[Rows]:
    """As `np.split`, which is too slow to cut hundreds of domains for each held-out one."""
    bounds = [*starts.tolist(), len(values)]
    return [values[start:end] for start, end in pairwise(bounds)]


def _uniform(keys: NDArray[np.uint64], salt: int) -> NDArray[np.float64]:
    """A number from 0 to 1 for each key, by SplitMix64's mixing."""
    mixed = keys + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((mixed >> np.uint64(11)) / 2**53)
