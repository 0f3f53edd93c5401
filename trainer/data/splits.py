"""Which rows train, validate and test: DomainBed's protocol, or a WILDS set's own."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.index import PARTS, Listing
from featcache.errors import DatasetError, SettingsError
from featcache.settings import nearest
from featcache.stores.table import Rows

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
    sources: tuple[str, ...]  # the training groups' names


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


class Splits:
    """Each domain is divided once, so holding out one after another costs little."""

    def __init__(self, listing: Listing, protocol: str, seed: int, label_ratio: float = 1) -> None:
        self._listing, self._protocol = listing, protocol
        divide = _official if protocol == OFFICIAL else _by_domain
        self._whole, self._validation = divide(listing, seed)
        self.train = {
            name: _thinned(rows, listing.labels, label_ratio) for name, rows in self._whole.items()
        }
        counts = {name: np.bincount(listing.labels[rows]) for name, rows in self._whole.items()}
        rescued = {
            label
            for its in counts.values()
            for label in np.flatnonzero((its > 0) & (label_ratio * its < 1))
        }
        self.warnings = [
            f"{name} has under five images, so none validates."
            for name, rows in self._validation.items()
            if not len(rows) and protocol != OFFICIAL
        ]
        if rescued:
            self.warnings.append(
                f"--label-ratio {label_ratio} would leave {len(rescued)} of the classes with no "
                "image in some domain. Each keeps one there."
            )

    def holding_out(self, domain: str) -> Split:
        train, validation, test = dict(self.train), dict(self._validation), np.arange(0)
        if self._protocol == LEAVE_ONE_OUT:
            test = self._whole[domain]
            del train[domain], validation[domain]
        elif self._protocol == OFFICIAL:
            test = np.flatnonzero(self._listing.parts == PARTS.index("test"))
        validating = list(filter(len, validation.values()))
        if not (train and validating and (len(test) or self._protocol == ALL_DOMAINS)):
            raise DatasetError(
                f"{self._listing.name} has too few images to train, validate and test with "
                f"{domain} held out. A source domain needs five, as a fifth of them validate."
            )
        return Split(list(train.values()), validating, test, tuple(train))


def domain_split(count: int, seed: int, domain: int) -> tuple[Rows, Rows]:
    """A domain's training and validation places, exactly as DomainBed draws them."""
    text = str((seed, domain)).encode()
    state = int(hashlib.md5(text, usedforsecurity=False).hexdigest(), 16) % 2**31
    order = np.random.RandomState(state).permutation(count)
    validating = int(_VALIDATION_SHARE * count)
    return order[validating:], order[:validating]


def _by_domain(listing: Listing, seed: int) -> tuple[dict[str, Rows], dict[str, Rows]]:
    in_order = np.argsort(listing.domain_ids, kind="stable")
    ends = np.cumsum(list(listing.domain_counts().values()))
    train, validation = {}, {}
    for number, (name, rows) in enumerate(
        zip(listing.domains, np.split(in_order, ends[:-1]), strict=True)
    ):
        larger, smaller = domain_split(len(rows), seed, number)
        train[name], validation[name] = rows[larger], rows[smaller]
    return train, validation


def _official(listing: Listing, seed: int) -> tuple[dict[str, Rows], dict[str, Rows]]:
    train, validation = (
        np.flatnonzero(listing.parts == PARTS.index(one)) for one in ("train", "val")
    )
    # Shuffled, so that a label ratio keeps a random share.
    train = np.random.RandomState(seed).permutation(train)
    domains = listing.domain_ids[train]
    groups = {listing.domains[domain]: train[domains == domain] for domain in np.unique(domains)}
    return {"all": train} if groups and _pools_batches(listing) else groups, {"val": validation}


def _thinned(rows: Rows, labels: NDArray[np.int32], ratio: float) -> Rows:
    if ratio == 1:
        return rows
    keep = np.zeros(len(rows), bool)
    for label in np.unique(labels[rows]).tolist():
        places = np.flatnonzero(labels[rows] == label)
        keep[places[: max(1, int(ratio * len(places)))]] = True
    return rows[keep]


def _pools_batches(listing: Listing) -> bool:
    return listing.benchmark is not None and CATALOGUE[listing.benchmark].pooled_batches


def _loosely(name: str) -> str:
    return name.casefold().replace(" ", "_")
