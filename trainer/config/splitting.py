"""From the settings to the kind of split, the protocol, and the splits themselves."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from featcache.cache.freshness import current_index
from featcache.cache.reader import Cache
from featcache.datasets.editions import is_known
from featcache.datasets.groups import groups_of
from featcache.datasets.index import Index, Listing
from featcache.datasets.own_split import TEST, UNMARKED, VALIDATION, marks_of
from featcache.datasets.sources import find_dataset
from featcache.errors import SettingsError
from featcache.hashing import digest
from featcache.settings import several
from trainer.config.memo import Memo
from trainer.config.objective import Objective
from trainer.config.settings import TrainSettings
from trainer.data.grouped import GroupedSplits
from trainer.data.labels import NO_LABEL, without_label
from trainer.data.splits import (
    ALL_DOMAINS,
    GROUPED,
    LEAVE_ONE_OUT,
    NO_TEST,
    OFFICIAL,
    OFFICIAL_TEST,
    Splits,
    choose_protocol,
)


def is_grouped(listing: Listing, settings: TrainSettings) -> bool:
    """The one switch between a benchmark's protocol and the defaults for a user's own images."""
    if settings.split is None and settings.group_by is None:
        return not is_known(listing)
    if settings.split not in (None, GROUPED):
        if settings.group_by is not None:
            raise SettingsError(f"--split {settings.split} has no groups. Drop it, or --group-by.")
        return False
    if listing.parts is not None:
        raise SettingsError(
            f"{listing.name} has an official split, and takes no other. Leave --split and "
            "--group-by out."
        )
    return True


def cached_images(cache: Cache, settings: TrainSettings, memo: Memo) -> Index:
    """The cache's index. A table's groups and marks are read anew, since they may be edited."""
    if not is_grouped(cache.index, settings):
        return cache.index
    named = find_dataset(settings.dataset, settings.data_dir) if settings.dataset else None
    return memo.once((cache.index, named), lambda: current_index(cache, named))


def protocol_for(listing: Listing, settings: TrainSettings, memo: Memo) -> str:
    """The user's own test is the default, as an official one is."""
    if not is_grouped(listing, settings):
        return choose_protocol(listing, settings.protocol)
    # Images without a label, as in a competition's test folder, make no test and no site.
    has_label = without_label(listing, settings.unlabelled).labels != NO_LABEL
    marks, domains = _marks(listing, memo)[has_label], listing.domain_ids[has_label]
    has_test = (marks == TEST).any()
    if settings.protocol:
        is_own_official = settings.protocol == OFFICIAL and has_test
        return OFFICIAL if is_own_official else choose_protocol(listing, settings.protocol)
    tests = several(settings.test_domain)
    if settings.train_domain or (marks == UNMARKED).all():
        return LEAVE_ONE_OUT
    if has_test:
        return OFFICIAL if tests in ((), (OFFICIAL_TEST,)) else LEAVE_ONE_OUT
    is_one_site = len(np.unique(domains[marks != VALIDATION])) < 2
    return ALL_DOMAINS if is_one_site and tests in ((), (NO_TEST,)) else LEAVE_ONE_OUT


def draw_splits(
    whole: Index,
    index: Index,
    protocol: str,
    objective: Objective,
    settings: TrainSettings,
    trained: frozenset[bytes],
    memo: Memo,
) -> tuple[Splits | GroupedSplits, Objective]:
    """The splits of `index`, which is `whole` less a label, and the objective that names them.

    The files whose hashes are in `trained` never validate under the grouped split.
    """
    drawn_by = (objective.recipe.seed, objective.recipe.label_ratio, settings.teacher is not None)
    if not is_grouped(whole, settings):
        key = (index, protocol, *drawn_by)
        return memo.once(key, lambda: Splits(*key)), objective
    marks = _marks(whole, memo)
    groups = memo.once(
        ("groups", whole, settings.group_by), lambda: groups_of(whole, settings.group_by)
    )
    splits = memo.once(
        (index, groups, trained, *drawn_by),
        lambda: GroupedSplits(index, groups, marks, *drawn_by, trained),
    )
    groups_hash = memo.once(
        ("hash", groups), lambda: digest([groups.keys[groups.numbers].tolist(), marks.tolist()])
    )
    # It is the default, and so no departure.
    in_effect = objective.in_effect | {"split": GROUPED, "groups_hash": groups_hash[:16]}
    return splits, replace(objective, in_effect=in_effect).with_facts(group_by=settings.group_by)


def _marks(listing: Listing, memo: Memo) -> NDArray[np.int8]:
    return memo.once(("marks", listing), lambda: marks_of(listing))
