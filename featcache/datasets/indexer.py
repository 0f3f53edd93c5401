"""Reading each file of a listing once, and telling later what has changed since."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.images import UnreadableImageError, content_hash, decode, opened
from featcache.datasets.index import FILE_FACTS, Index, Listing
from featcache.device.prefetch import map_rows
from featcache.errors import DatasetError
from featcache.text import counted, some

log = logging.getLogger(__name__)

Facts = tuple[NDArray[np.uint8], int, int, bool, int, int]  # a row of FILE_FACTS


def index_dataset(
    listing: Listing, *, skip_unreadable: bool = False, known: Iterable[Index] = ()
) -> Index:
    """Hash every image and make sure that it decodes, unless a `known` index vouches for it."""
    files, unreadable = _examine(listing, known)
    if reasons := {listing.paths[row]: reason for row, reason in unreadable.items()}:
        if not skip_unreadable:
            raise unreadable_error(listing.root, reasons)
        log.warning("Left out %s", _unreadable_files(listing.root, reasons))
    index = Index(
        **vars(listing.without(unreadable)),
        files=np.delete(files, list(unreadable)),
        skipped=tuple(listing.paths[row] for row in unreadable),
    )
    if emptied := [domain for domain, count in index.domain_counts().items() if not count]:
        raise DatasetError(f"No image of {some(emptied)} in {listing.root} can be read.")
    warn_of_cut_short(list(compress(index.paths, index.files["cut_short"])))
    return index


def warn_of_cut_short(paths: list[str]) -> None:
    if paths:
        log.warning(
            "%s cut short, and decoded as far as the data goes: %s",
            counted(len(paths), "image"),
            some(paths, 100),
        )


def unreadable_error(root: Path, reasons: Mapping[str, str]) -> DatasetError:
    return DatasetError(
        f"Found {_unreadable_files(root, reasons)}\n"
        "Fix or remove them, or leave them out with --skip-unreadable."
    )


def changes(index: Index, listing: Listing) -> list[str]:
    """How the dataset differs from its index, a line a file. Moving or touching is no change."""
    before, now = set(index.paths), set(listing.paths)
    added, removed = now - before - set(index.skipped), before - now
    if added or removed:
        return _lines("added", added) + _lines("removed", removed)

    relabelled = {path for path, *_ in set(_labels(index)) ^ set(_labels(listing))} & before
    repaired = [
        path
        for path in now.intersection(index.skipped)
        if not isinstance(_read_facts(listing, path), str)
    ]
    touched = [
        row
        for row, path in enumerate(index.paths)
        if not _is_untouched(listing.root / path, index.files[row])
    ]
    rehashed = map_rows(
        lambda row: _has_hash(listing.root / index.paths[row], index.files[row]["hash"]),
        touched,
        f"Comparing {listing.name}",
    )
    changed = {index.paths[row] for row, same in rehashed if not same}
    return _lines("changed", changed) + _lines("relabelled", relabelled) + _lines("added", repaired)


def _examine(listing: Listing, known: Iterable[Index]) -> tuple[NDArray[np.void], dict[int, str]]:
    """Each row's facts, and the reason for each row that cannot be read."""
    files = np.zeros(len(listing), FILE_FACTS)
    unread = np.ones(len(listing), bool)
    for index in known:
        if (index.root, index.decoding) == (listing.root, listing.decoding):
            for row, facts in _untouched(index, listing, np.flatnonzero(unread).tolist()):
                files[row], unread[row] = facts, False

    unreadable = {}
    for row, outcome in map_rows(
        lambda row: _read_facts(listing, listing.paths[row]),
        np.flatnonzero(unread).tolist(),
        f"Indexing {listing.name}",
    ):
        if isinstance(outcome, str):
            unreadable[row] = outcome
        else:
            files[row] = outcome
    return files, unreadable


def _unreadable_files(root: Path, reasons: Mapping[str, str]) -> str:
    lines = "".join(f"\n  {path}: {reason}" for path, reason in reasons.items())
    return f"{counted(len(reasons), 'unreadable file')} in {root}:{lines}"


def _read_facts(listing: Listing, relative: str) -> Facts | str:
    """A file's facts, or why it cannot be read."""
    path = listing.root / relative
    try:
        with opened(path) as file:
            status = path.stat()  # first, so that a write during the read shows as a change later
            # At an eighth of its size a JPEG is still read to its end, in a fraction of the time.
            picture = decode(file, listing.decoding, at_least=1)
            digest = content_hash(file)
    except UnreadableImageError as error:
        return error.reason
    _, width, height, cut_short = picture
    return digest, width, height, cut_short, status.st_size, status.st_mtime_ns


def _has_hash(path: Path, expected: NDArray[np.uint8]) -> bool:
    try:
        with opened(path) as file:
            return np.array_equal(content_hash(file), expected)
    except UnreadableImageError:
        return False


def _untouched(index: Index, listing: Listing, rows: list[int]) -> Iterator[tuple[int, np.void]]:
    known_rows = {path: row for row, path in enumerate(index.paths)}
    for row in rows:
        if (known_row := known_rows.get(listing.paths[row])) is not None:
            facts = index.files[known_row]
            if _is_untouched(listing.root / listing.paths[row], facts):
                yield row, facts


def _is_untouched(path: Path, facts: np.void) -> bool:
    try:
        status = path.stat()
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (int(facts["size"]), int(facts["modified_ns"]))


def _labels(listing: Listing) -> Iterator[tuple[str, str, str, int | None]]:
    return zip(
        listing.paths,
        (listing.domains[domain] for domain in listing.domain_ids.tolist()),
        (listing.classes[label] for label in listing.labels.tolist()),
        [None] * len(listing) if listing.parts is None else listing.parts.tolist(),
        strict=True,
    )


def _lines(verb: str, paths: Iterable[str]) -> list[str]:
    return [f"{verb}: {path}" for path in sorted(paths)]
