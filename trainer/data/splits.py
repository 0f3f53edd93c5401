"""Which rows train, validate and test: DomainBed's protocol, or a WILDS set's own."""

import hashlib
import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.index import PARTS, Listing
from featcache.errors import DatasetError, SettingsError
from featcache.settings import nearest
from featcache.stores.table import Rows

log = logging.getLogger(__name__)

LEAVE_ONE_OUT = "leave-one-out"
OFFICIAL = "official"
OFFICIAL_TEST = "test"
ALL_DOMAINS = "all-domains"
NO_TEST = "none"
_VALIDATION_SHARE = 0.2


@dataclass(frozen=True)
class Split:
    train: list[Rows]  # a batch draws equally from each group
    validation: list[Rows]  # scores are means over these groups
    test: Rows  # empty if all domains are sources


def choose_protocol(listing: Listing, asked: str | None) -> str:
    if asked == OFFICIAL and listing.parts is None:
        raise SettingsError(f"{listing.name} has no official split. Leave --protocol out.")
    if asked in (LEAVE_ONE_OUT, ALL_DOMAINS) and _pools_batches(listing):
        raise SettingsError(
            f"{listing.name} has too many domains to draw from each. Use --protocol official."
        )
    return asked or (LEAVE_ONE_OUT if listing.parts is None else OFFICIAL)


def held_out_domains(listing: Listing, protocol: str, asked: str | None) -> list[str]:
    """The runs that one command makes."""
    if protocol == ALL_DOMAINS:
        if asked not in (None, NO_TEST):
            raise SettingsError(
                f"--protocol {ALL_DOMAINS} holds no domain out. Drop --test-domain."
            )
        return [NO_TEST]
    if protocol == OFFICIAL:
        if asked not in (None, OFFICIAL_TEST):
            raise SettingsError(
                f"--test-domain has no effect under the official split of {listing.name}. "
                "Leave it out, or add --protocol leave-one-out."
            )
        return [OFFICIAL_TEST]
    if len(listing.domains) < 2:
        raise DatasetError(
            f"{listing.name} has one domain, {listing.domains[0]}; holding one out takes two. "
            f"--protocol {ALL_DOMAINS} trains without a test."
        )
    return list(listing.domains) if asked is None else [named_domain(listing, asked)]


def named_domain(listing: Listing, asked: str, flag: str = "--test-domain") -> str:
    if asked in listing.domains:
        return asked
    matches = [domain for domain in listing.domains if _loosely(domain) == _loosely(asked)]
    if len(matches) != 1:
        raise SettingsError(
            f"{flag} must be one of {', '.join(listing.domains)}, not {asked!r}."
            + nearest(asked, listing.domains)
        )
    return matches[0]


def make_split(
    listing: Listing, protocol: str, test_domain: str, seed: int, label_ratio: float = 1.0
) -> Split:
    if protocol == OFFICIAL:
        split = _official(listing, seed)
    else:
        held_out = None if protocol == ALL_DOMAINS else listing.domains.index(test_domain)
        split = _leave_one_out(listing, held_out, seed)
    if not (split.train and split.validation and (len(split.test) or protocol == ALL_DOMAINS)):
        raise DatasetError(
            f"{listing.name} has too few images to train, validate and test with {test_domain} "
            "held out. A source domain needs five, as a fifth of them validate."
        )
    if label_ratio == 1:
        return split
    return Split(_thinned(split.train, listing.labels, label_ratio), split.validation, split.test)


def domain_split(count: int, seed: int, domain: int) -> tuple[Rows, Rows]:
    """A domain's training and validation places, exactly as DomainBed draws them."""
    text = str((seed, domain)).encode()
    state = int(hashlib.md5(text, usedforsecurity=False).hexdigest(), 16) % 2**31
    order = np.random.RandomState(state).permutation(count)
    validating = int(_VALIDATION_SHARE * count)
    return order[validating:], order[:validating]


def _leave_one_out(listing: Listing, held_out: int | None, seed: int) -> Split:
    train, validation = [], []
    for domain in range(len(listing.domains)):
        rows = np.flatnonzero(listing.domain_ids == domain)
        larger, smaller = domain_split(len(rows), seed, domain)
        train.append(rows[larger])
        validation.append(rows[smaller])
        if not len(smaller) and domain != held_out:
            log.warning(f"{listing.domains[domain]} has under five images, so none validates.")
    test = np.arange(0)
    if held_out is not None:
        test = train.pop(held_out)
        del validation[held_out]
    return Split(train, [rows for rows in validation if len(rows)], test)


def _official(listing: Listing, seed: int) -> Split:
    train, validation, test = (
        np.flatnonzero(listing.parts == PARTS.index(part)) for part in ("train", "val", "test")
    )
    # Shuffled, so that a label ratio keeps a random share.
    train = np.random.RandomState(seed).permutation(train)
    domains = np.zeros_like(train) if _pools_batches(listing) else listing.domain_ids[train]
    groups = [train[domains == domain] for domain in np.unique(domains)]
    return Split(groups, [validation] if len(validation) else [], test)


def _thinned(groups: list[Rows], labels: NDArray[np.int32], ratio: float) -> list[Rows]:
    thinned, rescued = [], set()
    for rows in groups:
        keep = np.zeros(len(rows), bool)
        for label in np.unique(labels[rows]).tolist():
            places = np.flatnonzero(labels[rows] == label)
            count = int(ratio * len(places))
            keep[places[: max(1, count)]] = True
            if not count:
                rescued.add(label)
        thinned.append(rows[keep])
    if rescued:
        log.warning(
            f"--label-ratio {ratio} would leave {len(rescued)} of the classes with no image in "
            "some source domain. Each keeps one there."
        )
    return thinned


def _pools_batches(listing: Listing) -> bool:
    return listing.benchmark is not None and CATALOGUE[listing.benchmark].pooled_batches


def _loosely(name: str) -> str:
    return name.casefold().replace(" ", "_")
