"""Which rows train, validate and test: DomainBed's protocol, or a WILDS set's own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.index import PARTS, Listing
from featcache.errors import DatasetError, SettingsError, one_line
from featcache.settings import nearest
from featcache.stores.table import Rows
from trainer.data.labels import NO_LABEL, labelled_domains, without_label
from trainer.recipe import CHOSEN_DOMAINS, seed_hash

LEAVE_ONE_OUT = "leave-one-out"
OFFICIAL = "official"
OFFICIAL_TEST = "test"
ALL_DOMAINS = "all-domains"
NO_TEST = "none"
GROUPED = "grouped"
DOMAINBED = "domainbed"
VALIDATION_SHARE = 0.2


def _no_rows() -> Rows:
    return np.arange(0)


@dataclass(frozen=True)
class Split:
    train: list[Rows]  # a batch draws equally from each group
    validation: list[Rows]  # scores are means over these groups
    test: Rows  # empty if all domains are sources, and the user marked no test
    sources: tuple[str, ...]  # the training groups' names
    held_out: dict[str, tuple[Rows, Rows]]  # each test domain's in split and out split
    labelled: list[Rows]  # of each training group, the rows whose labels may be read
    # The rest are of the grouped split alone.
    groups: Rows | None = None  # a group's number for every row of the index
    whole_tests: dict[str, Rows] = field(default_factory=dict)  # of each held-out domain
    source_test: Rows = field(
        default_factory=_no_rows
    )  # the sources' own, beside a held-out domain
    left_out: Rows = field(default_factory=_no_rows)  # sources' rows in the group of a scored one
    must_train: Rows = field(default_factory=_no_rows)  # the groups that the start has trained on
    has_own_validation: bool = False  # the user marked it

    @property
    def is_grouped(self) -> bool:
        return self.groups is not None

    @property
    def tests(self) -> dict[str, Rows]:
        """The rows that each held-out domain is scored on."""
        return self.whole_tests or {name: rows for name, (rows, _) in self.held_out.items()}

    @property
    def has_unlabelled(self) -> bool:
        return sum(map(len, self.labelled)) < sum(map(len, self.train))


class Holdout(NamedTuple):
    """What one run is tested on. Without `sources`, it trains on all else."""

    protocol: str
    tests: tuple[str, ...]
    sources: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Stored, and hashed into a run's name. It cannot tell a and b from a domain `a+b`."""
        return "+".join(self.tests)

    @property
    def held_out(self) -> tuple[str, ...]:
        """Those of `tests` that are domains."""
        return self.tests if self.protocol in (LEAVE_ONE_OUT, CHOSEN_DOMAINS) else ()


def choose_protocol(listing: Listing, asked: str | None) -> str:
    if asked == OFFICIAL and listing.parts is None:
        raise SettingsError(f"{listing.name} has no official split. Leave --protocol out.")
    if asked in (LEAVE_ONE_OUT, ALL_DOMAINS) and _pools_batches(listing):
        raise SettingsError(
            f"{listing.name} has too many domains to draw from each. Use --protocol official."
        )
    return asked or (LEAVE_ONE_OUT if listing.parts is None else OFFICIAL)


def holdouts(
    listing: Listing, protocol: str, tests: tuple[str, ...], sources: tuple[str, ...]
) -> list[Holdout]:
    """The runs that one command makes, given its --test-domain and --train-domain."""
    sources = _named_domains(listing, sources, "--train-domain")
    if protocol == ALL_DOMAINS:
        if tests not in ((), (NO_TEST,)):
            raise SettingsError(
                f"--protocol {ALL_DOMAINS} holds no domain out. Drop --test-domain."
            )
        return [Holdout(protocol, (NO_TEST,), sources if sources != listing.domains else ())]
    if protocol == OFFICIAL:
        if sources or tests not in ((), (OFFICIAL_TEST,)):
            raise SettingsError(
                f"--{'train' if sources else 'test'}-domain has no effect under the official "
                f"split of {listing.name}. Leave it out, or add --protocol leave-one-out."
            )
        return [Holdout(protocol, (OFFICIAL_TEST,))]
    if len(listing.domains) < 2:
        raise DatasetError(
            f"{listing.name} has one domain, {one_line(listing.domains[0])}; holding one out "
            f"takes two. --protocol {ALL_DOMAINS} trains without a test."
        )
    if not (tests or sources):
        return [Holdout(protocol, (name,)) for name in labelled_domains(listing)]
    return [_chosen(listing, _named_domains(listing, tests, "--test-domain"), sources)]


def _chosen(listing: Listing, tests: tuple[str, ...], sources: tuple[str, ...]) -> Holdout:
    if both := [name for name in tests if name in sources]:
        raise SettingsError(f"{both[0]} is both a --train-domain and a --test-domain. Keep one.")
    others = tuple(name for name in listing.domains if name not in (*tests, *sources))
    testable = labelled_domains(listing)
    tests, sources = tests or tuple(name for name in others if name in testable), sources or others
    if not sources:
        raise SettingsError("--test-domain names every domain, and none is left to train on.")
    if not tests:
        raise SettingsError(
            "--train-domain names every domain, and none is left to test on. "
            f"--protocol {ALL_DOMAINS} trains without a test."
        )
    if len(tests) == 1 and len(sources) == len(listing.domains) - 1:
        return Holdout(LEAVE_ONE_OUT, tests)
    return Holdout(CHOSEN_DOMAINS, tests, sources)


def _named_domains(listing: Listing, asked: tuple[str, ...], flag: str) -> tuple[str, ...]:
    """In the dataset's order, so that the order of the flags makes no other run."""
    named = {named_domain(listing, name, flag) for name in asked}
    return tuple(name for name in listing.domains if name in named)


def named_domain(listing: Listing, asked: str, flag: str = "--test-domain") -> str:
    if asked in listing.domains:
        return asked
    matches = [domain for domain in listing.domains if _loosely(domain) == _loosely(asked)]
    if len(matches) != 1:
        raise SettingsError(
            f"{flag} must be one of {one_line(', '.join(listing.domains))}, not {asked!r}."
            + nearest(asked, listing.domains)
        )
    return matches[0]


class Splits:
    """Each domain is divided once, so holding out one after another costs little.

    With `semi_supervised`, the rows that have no label, or lose it to the ratio, train too.
    """

    def __init__(
        self,
        listing: Listing,
        protocol: str,
        seed: int,
        label_ratio: float = 1,
        semi_supervised: bool = False,
    ) -> None:
        self._listing, self._protocol = listing, protocol
        divide = _official if protocol == OFFICIAL else _by_domain
        drawn, self._validation = divide(listing, seed)
        self._whole = {name: rows[listing.labels[rows] != NO_LABEL] for name, rows in drawn.items()}
        self.labelled = {
            name: _thinned(rows, listing.labels, label_ratio) for name, rows in self._whole.items()
        }
        self.train = drawn if semi_supervised else self.labelled
        counts = {name: np.bincount(listing.labels[rows]) for name, rows in self._whole.items()}
        rescued = {
            label
            for sizes in counts.values()
            for label in np.flatnonzero((sizes > 0) & (label_ratio * sizes < 1))
        }
        self.warnings = [
            f"{name} has under five images, so none validates."
            for name, rows in self._validation.items()
            if not len(rows) and protocol != OFFICIAL and len(self._whole[name])
        ]
        if rescued:
            self.warnings.append(
                f"--label-ratio {label_ratio} would leave {len(rescued)} of the classes with no "
                "image in some domain. Each keeps one there."
            )

    def holding_out(self, domain: str) -> Split:
        return self.of(Holdout(self._protocol, (domain,)))

    def of(self, holdout: Holdout) -> Split:
        listing, tests = self._listing, holdout.held_out
        held_out = {name: (self._whole[name], self._validation[name]) for name in tests}
        test = np.concatenate([np.arange(0), *(larger for larger, _ in held_out.values())])
        if holdout.protocol == OFFICIAL:
            is_tested = (listing.parts == PARTS.index("test")) & (listing.labels != NO_LABEL)
            test = np.flatnonzero(is_tested)

        def of_sources(parts: dict[str, Rows]) -> dict[str, Rows]:
            names = holdout.sources or (name for name in parts if name not in held_out)
            return {name: parts[name] for name in names if len(parts[name])}

        train, validation = of_sources(self.train), of_sources(self._validation)
        if untestable := [name for name, (larger, _) in held_out.items() if not len(larger)]:
            raise DatasetError(f"{one_line(untestable[0])} has no labelled image to test on.")
        if not (train and validation and (len(test) or holdout.protocol == ALL_DOMAINS)):
            raise DatasetError(
                f"{listing.name} has too few images to train, validate and test with "
                f"{one_line(holdout.name)} held out. A source domain needs five, as a fifth of "
                "them validate."
            )
        labelled = [self.labelled[name] for name in train]
        return Split([*train.values()], [*validation.values()], test, (*train,), held_out, labelled)


def recorded_tests(record: Mapping[str, Any]) -> list[str]:
    """The domains that a run held out. Its `test_domain` may only look like one's name."""
    if record.get("protocol") == LEAVE_ONE_OUT:
        return [record["test_domain"]]
    return list(record.get("test_domains", ()))


def recorded_split(listing: Listing, record: Mapping[str, Any]) -> Split:
    """DomainBed's split of the run with this `result.json`, of the images that it was made from."""
    recipe = record["recipe"]
    holdout = Holdout(
        record["protocol"],
        tuple(record.get("test_domains", [record["test_domain"]])),
        tuple(record.get("train_domains", ())),
    )
    listing = without_label(listing, recipe.get("unlabelled"))
    ratio, is_taught = recipe["label_ratio"], "teacher" in recipe
    return Splits(listing, holdout.protocol, record["seed"], ratio, is_taught).of(holdout)


def domain_split(count: int, seed: int, domain: int) -> tuple[Rows, Rows]:
    """A domain's training and validation places, exactly as DomainBed draws them."""
    order = np.random.RandomState(seed_hash(seed, domain)).permutation(count)
    validating = int(VALIDATION_SHARE * count)
    return order[validating:], order[:validating]


def _by_domain(listing: Listing, seed: int) -> tuple[dict[str, Rows], dict[str, Rows]]:
    in_order = np.argsort(listing.domain_ids, kind="stable")
    ends = np.cumsum(list(listing.domain_counts().values()))
    train, validation = {}, {}
    for number, (name, rows) in enumerate(
        zip(listing.domains, np.split(in_order, ends[:-1]), strict=True)
    ):
        # The labelled rows are divided as they would be without the others.
        has_label = listing.labels[rows] != NO_LABEL
        larger, smaller = domain_split(int(has_label.sum()), seed, number)
        train[name] = np.concatenate([rows[has_label][larger], rows[~has_label]])
        validation[name] = rows[has_label][smaller]
    return train, validation


def _official(listing: Listing, seed: int) -> tuple[dict[str, Rows], dict[str, Rows]]:
    train, validation = (
        np.flatnonzero(listing.parts == PARTS.index(part)) for part in ("train", "val")
    )
    validation = validation[listing.labels[validation] != NO_LABEL]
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
