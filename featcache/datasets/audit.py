"""A full decode of a dataset, to find what would spoil an experiment before it starts."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from featcache.datasets.images import MAX_PIXELS, UnreadableImageError, decode, opened
from featcache.datasets.index import Listing
from featcache.device.prefetch import map_rows


@dataclass(frozen=True)
class Checkup:
    readable: Listing
    unreadable: dict[str, str]  # the reason, by path
    cut_short: list[str]
    leaks: list[list[str]]  # each is the paths of one picture that is in several domains


class _Decoded(NamedTuple):
    picture_hash: bytes
    cut_short: bool


def check_dataset(listing: Listing) -> Checkup:
    unreadable: dict[int, str] = {}
    cut_short = []
    rows_by_picture: dict[bytes, list[int]] = defaultdict(list)
    for row, outcome in map_rows(
        lambda row: _decode(listing, row), range(len(listing)), f"Checking {listing.name}"
    ):
        if isinstance(outcome, str):
            unreadable[row] = outcome
            continue
        rows_by_picture[outcome.picture_hash].append(row)
        if outcome.cut_short:
            cut_short.append(listing.paths[row])
    return Checkup(
        readable=listing.without(unreadable),
        unreadable={listing.paths[row]: reason for row, reason in unreadable.items()},
        cut_short=cut_short,
        leaks=[
            [listing.paths[row] for row in rows]
            for rows in rows_by_picture.values()
            # Rows are sorted by domain.
            if listing.domain_ids[rows[0]] != listing.domain_ids[rows[-1]]
        ],
    )


def _decode(listing: Listing, row: int) -> _Decoded | str:
    """The pixels are hashed, not the file, so a copy with other tags or in another format shows."""
    try:
        with opened(listing.root / listing.paths[row]) as file:
            picture = decode(file, listing.decoding, at_least=MAX_PIXELS)
    except UnreadableImageError as error:
        return error.reason
    digest = xxhash.xxh3_128_digest(picture.image.tobytes(), seed=picture.width)
    return _Decoded(digest, picture.cut_short)
