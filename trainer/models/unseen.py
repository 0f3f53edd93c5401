"""Which images give a fair score: not those that a model trained on, nor others of their groups."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.editions import is_known
from featcache.datasets.groups import Groups, groups_of
from featcache.datasets.index import Index
from featcache.datasets.own_split import TEST, marks_of
from featcache.errors import DatasetError, SettingsError
from featcache.stores.table import Rows
from featcache.text import counted
from trainer.data.labels import unlabelled_classes
from trainer.data.splits import named_domain, recorded_tests
from trainer.models.images import (
    Images,
    LabelledAnswers,
    among,
    cached_answers,
    group_column,
    own_cache,
    seen_by,
)
from trainer.models.loose import UNLABELLED
from trainer.models.model import Model, Seen
from trainer.models.out_of_fold import OutOfFold
from trainer.models.settings import UseSettings

CROSS_VALIDATED = "cross-validated"

Mask = NDArray[np.bool_]


class Role(IntEnum):
    """What an image was to the model."""

    TEST = 0
    FRESH = 1
    VALIDATION = 2
    RELATED = 3  # in one group with an image that it trained on
    TRAINED = 4


@dataclass(frozen=True)
class Selection:
    part: str
    rows: Rows  # to score
    asked: Rows  # all that the flags named
    roles: NDArray[np.int8]  # for each row of the index
    groups: NDArray[np.integer]  # likewise
    has_labels: bool
    seen: Seen
    out_of_fold: OutOfFold | None  # if its answers stand for the model's

    @property
    def left_out(self) -> Rows:
        """For the model's training, and not merely as no part of its test."""
        return np.setdiff1d(self.asked[self.roles[self.asked] >= Role.RELATED], self.rows)

    @property
    def is_trained(self) -> Mask:
        """For each of the rows: whether its answer is flattered by training."""
        is_trained = self.roles[self.rows] >= Role.RELATED
        return is_trained if self.out_of_fold is None else np.zeros_like(is_trained)

    @property
    def knows_roles(self) -> bool:
        """An earlier release's model may not tell its validation images from fresh ones."""
        return self.out_of_fold is None and bool(self.seen.validated)

    def answered(self, model: Model, images: Images, settings: UseSettings) -> LabelledAnswers:
        answers = None
        if self.out_of_fold:
            answers = self.out_of_fold.answers(images.index, self.rows)
        elif settings.precision == "auto":
            answers = cached_answers(model, images, self.rows)
        return LabelledAnswers.of(model, images, self.rows, answers)


def select(model: Model, images: Images, domain: str | None, all_images: bool) -> Selection:
    """Images without a label are taken only where none has one."""
    index, seen = images.index, seen_by(model, images)
    asked = np.arange(len(index))
    if domain is not None:
        asked = images.rows_of(named_domain(index, domain, "--domain"))
    labelled = asked[_has_label(model, index)[asked]]
    asked = labelled if len(labelled) else asked
    groups, is_related = _groups(model, images, seen)
    roles = _roles(images, seen, is_related)
    out_of_fold = None if all_images or not len(labelled) else OutOfFold.of(model)

    parts = [("all", np.ones(len(index), bool))]
    if not all_images:
        parts = _fair_parts(model, images, seen, roles, out_of_fold)
    for part, is_in in parts:
        rows = asked[is_in[asked]]
        if len(rows):
            name = "all" if part == "unseen" and len(rows) == len(asked) else part
            answers = out_of_fold if part == CROSS_VALIDATED else None
            return Selection(name, rows, asked, roles, groups, bool(len(labelled)), seen, answers)
    raise DatasetError(
        f"No image is left to score: {model.path} trained on each of the "
        f"{counted(len(asked), 'image')} here, or on another of its group. Name other images with "
        "--dataset. --all-images scores these all the same, and flatters the model."
    )


def _fair_parts(
    model: Model, images: Images, seen: Seen, roles: NDArray[np.int8], out_of_fold: OutOfFold | None
) -> list[tuple[str, Mask]]:
    """With their names, in order of preference."""
    index, is_unseen = images.index, roles < Role.RELATED
    folds = [(CROSS_VALIDATED, out_of_fold.has(index))] if out_of_fold else []
    if not images.is_own:
        return [("unseen", is_unseen), *folds]
    is_held_out = _in_domains(index, recorded_tests(model.record))
    if images.split is None and not seen.validated:  # an earlier release kept no lists
        return [("held-out", is_held_out & is_unseen), ("unseen", is_unseen)]
    is_test = roles == Role.TEST
    if images.split is None:  # by their hashes, copies among the sources pass for test images
        is_original = is_held_out | (marks_of(index) == TEST)
        is_test &= is_original | ~among(index, _hashes_of(index, is_original))
    return [
        ("test", is_test & is_held_out),
        ("test", is_test),  # a part of each domain
        *folds,
        ("validation", roles == Role.VALIDATION),
        ("unseen", is_unseen),
    ]


def _groups(model: Model, images: Images, seen: Seen) -> tuple[NDArray[np.integer], Mask]:
    """Each row's group, and whether the model trained on an image of that group."""
    index, split, trained = images.index, images.split, seen.hashes or frozenset()
    if split and split.groups is not None:
        return split.groups, np.isin(split.groups, split.groups[among(index, trained)])
    if split or is_known(index):
        return np.arange(len(index)), np.zeros(len(index), bool)
    groups = _groups_as_in_training(model, index)
    is_related = np.isin(groups.numbers, groups.numbers[among(index, trained)])
    cache = own_cache(model) if index.columns else None
    if cache and cache.index.columns:
        # A patient's earlier photos need not be in this table.
        theirs = _groups_as_in_training(model, cache.index)
        keys = theirs.keys[theirs.numbers[among(cache.index, trained)]]
        is_related |= np.isin(groups.keys[groups.numbers], keys) & _may_be_a_source(index, seen)
    return groups.numbers, is_related


def _may_be_a_source(index: Index, seen: Seen) -> Mask:
    """Another site numbers its own patients. A table that names no site may be of any."""
    names_no_site = index.domains == (index.name,)
    return _in_domains(index, index.domains if names_no_site else seen.domains)


def _groups_as_in_training(model: Model, index: Index) -> Groups:
    with suppress(SettingsError):  # these images lack the run's column
        return groups_of(index, group_column(model))
    return groups_of(index)


def _roles(images: Images, seen: Seen, is_related: Mask) -> NDArray[np.int8]:
    index, split = images.index, images.split
    roles = np.full(len(index), Role.FRESH, np.int8)
    is_trained = among(index, seen.hashes or frozenset())
    if split is None:
        is_validation, is_test = among(index, seen.validated), among(index, seen.tested)
    else:
        is_validation = _mask(index, np.concatenate(split.validation))
        is_test = _mask(index, np.concatenate([split.test, split.source_test]))
        if not split.is_grouped:  # the papers' protocol scores a copy of a training image too
            is_trained &= ~(copies_of_training(images) & (is_validation | is_test))
    if images.is_own:  # the run's split stands
        is_related = is_related & ~is_validation
    roles[is_validation] = Role.VALIDATION
    roles[is_related] = Role.RELATED
    roles[is_test] = Role.TEST
    roles[is_trained] = Role.TRAINED
    return roles


def copies_of_training(images: Images) -> Mask:
    """Of the run's own images, those that did not train, but have the bytes of one that did."""
    assert images.split is not None
    index, train = images.index, np.concatenate(images.split.train)
    return among(index, _hashes_of(index, train)) & ~_mask(index, train)


def _hashes_of(index: Index, rows: Rows | Mask) -> frozenset[bytes]:
    return frozenset(map(bytes, index.files["hash"][rows]))


def _has_label(model: Model, index: Index) -> Mask:
    """A model of an earlier release may have learnt `unlabelled` as a class."""
    names = unlabelled_classes(index.classes, UNLABELLED)
    names = [name for name in names if name not in model.classes]
    if model.unlabelled:
        names += unlabelled_classes(index.classes, model.unlabelled)
    return ~np.isin(index.labels, [index.classes.index(name) for name in names])


def _in_domains(index: Index, names: Collection[str]) -> Mask:
    numbers = [number for number, name in enumerate(index.domains) if name in names]
    return np.isin(index.domain_ids, numbers)


def _mask(index: Index, rows: Rows) -> Mask:
    mask = np.zeros(len(index), bool)
    mask[rows] = True
    return mask
