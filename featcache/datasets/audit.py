"""A full decode of a dataset, to find what would spoil an experiment before it starts."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import xxhash

from featcache.datasets.images import IN_FULL_UP_TO, UnreadableImageError, decode, opened
from featcache.datasets.index import Listing
from featcache.datasets.indexer import flawed
from featcache.datasets.levels import Flaw, Levels, fitted_decoding
from featcache.device.prefetch import map_rows
from featcache.errors import one_line


@dataclass(frozen=True)
class Checkup:
    readable: Listing
    unreadable: dict[str, str]  # the reason, by path
    cut_short: list[str]
    flawed: dict[Flaw, list[str]]
    # Each group is the paths of one picture:
    leaks: list[list[str]]  # in several domains
    conflicts: list[list[str]]  # with several labels
    copies: list[list[str]]  # in one domain


class _Decoded(NamedTuple):
    picture_hash: bytes
    cut_short: bool
    levels: Levels


def check_dataset(listing: Listing) -> Checkup:
    unreadable: dict[int, str] = {}
    cut_short, levels = [], {}
    rows_by_picture: dict[bytes, list[int]] = defaultdict(list)
    for row, outcome in map_rows(
        lambda row: _decode(listing, row), range(len(listing)), f"Checking {one_line(listing.name)}"
    ):
        if isinstance(outcome, str):
            unreadable[row] = outcome
            continue
        rows_by_picture[outcome.picture_hash].append(row)
        levels[listing.paths[row]] = outcome.levels
        if outcome.cut_short:
            cut_short.append(listing.paths[row])

    def paths(groups: Iterable[list[int]]) -> list[list[str]]:
        return [[listing.paths[row] for row in rows] for rows in groups]

    decoding = fitted_decoding(listing.decoding, levels.values())
    repeated = [rows for rows in rows_by_picture.values() if len(rows) > 1]
    return Checkup(
        readable=replace(listing.without(unreadable), decoding=decoding),
        unreadable={listing.paths[row]: reason for row, reason in unreadable.items()},
        cut_short=cut_short,
        flawed={flaw: [] for flaw in Flaw} | flawed(levels, decoding),
        leaks=paths(rows for rows in repeated if len(set(listing.domain_ids[rows])) > 1),
        conflicts=paths(rows for rows in repeated if len(set(listing.labels[rows])) > 1),
        copies=paths(
            [row for row in rows if listing.domain_ids[row] == domain]
            for rows in repeated
            for domain, count in Counter(listing.domain_ids[rows].tolist()).items()
            if count > 1
        ),
    )


def _decode(listing: Listing, row: int) -> _Decoded | str:
    """The pixels are hashed, not the file, so a copy with other tags or in another format shows."""
    path = listing.paths[row]
    if path in listing.unresolved:
        return listing.unresolved[path]
    try:
        with opened(listing.root / path) as file:
            picture = decode(file, listing.decoding, at_least=IN_FULL_UP_TO)
    except UnreadableImageError as error:
        return error.reason
    # Until the dataset's white is known, 8 bits may not tell deep images apart.
    pixels = picture.deep.values if picture.deep else picture.image
    digest = xxhash.xxh3_128_digest(pixels.tobytes(), seed=picture.width)
    return _Decoded(digest, picture.cut_short, picture.levels())
