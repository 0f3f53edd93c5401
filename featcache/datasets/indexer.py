"""Reading each file of a listing once, and telling later what has changed since."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.editions import is_known
from featcache.datasets.folders import UNREADABLE_FORMAT, has_image_suffix
from featcache.datasets.images import (
    IN_FULL_UP_TO,
    UnreadableImageError,
    content_hash,
    decode,
    is_deep,
    opened,
    opened_with_status,
)
from featcache.datasets.index import FILE_FACTS, Decoding, Index, Listing
from featcache.datasets.layouts.file_names import loose_path
from featcache.datasets.levels import Flaw, Levels, fitted_decoding, is_partial_range
from featcache.datasets.stamps import read_stamps, suspects
from featcache.datasets.thumbnails import DECODED_SIDE, SIDE, Thumbnails, thumbnail
from featcache.device.prefetch import map_rows
from featcache.errors import DatasetError, one_line
from featcache.text import counted, some

log = logging.getLogger(__name__)

Facts = tuple[NDArray[np.uint8], int, int, bool, int, int]  # a row of FILE_FACTS

_FORMER_MAX_PIXELS = 80_000_000
_SAMPLED_FOR_DARKNESS = 32


class _Examined(NamedTuple):
    facts: Facts
    levels: Levels
    is_newly_readable: bool  # an earlier version would have skipped it
    thumbnail: Thumbnails | None


def index_dataset(
    listing: Listing,
    *,
    skip_unreadable: bool = False,
    known: Iterable[Index] = (),
    rehash: bool = False,
    is_handled: Callable[[Index, int], bool] = lambda index, row: False,
) -> Index:
    """Hash every image and make sure that it decodes, unless a `known` index vouches for it.

    With `rehash`, it vouches only for a file that is read and has the same hash. `is_handled`
    tells a flawed image that needs no warning.
    """
    stamps = read_stamps(listing.root, listing.paths)  # first, so that a later change shows
    files, thumbnails, unreadable, levels = _examine(listing, known, rehash)
    decoding = fitted_decoding(listing.decoding, levels.values())
    readable = replace(listing.without(unreadable), decoding=decoding)
    if reasons := {listing.paths[row]: reason for row, reason in unreadable.items()}:
        if not skip_unreadable or emptied_domains(readable):
            raise unreadable_error(readable, reasons)
        log.warning("Left out %s", _unreadable_files(listing.root, reasons))
    index = Index(
        **vars(readable),
        files=np.delete(files, list(unreadable)),
        skipped=tuple(listing.paths[row] for row in unreadable),
        stamps=np.delete(stamps, list(unreadable)),
        thumbnails=None if thumbnails is None else np.delete(thumbnails, list(unreadable), axis=0),
    )
    if is_partial_range(decoding):
        log.info(f"The 16-bit images use part of their range, so they are decoded as {decoding}.")
    warn_of_cut_short(list(compress(index.paths, index.files["cut_short"])))
    for flaw, paths in flawed(levels, decoding).items():
        rows = {path: row for row, path in enumerate(index.paths)}
        if unhandled := [path for path in paths if not is_handled(index, rows[path])]:
            log.warning(flaw.warning(unhandled))
    return index


def read_thumbnails(index: Index) -> Thumbnails | None:
    """For an index that has none. None if its files are gone, or are others by now."""
    thumbnails = np.zeros((len(index), SIDE * SIDE), np.uint8)
    for row, outcome in map_rows(
        lambda row: _read_facts(index, index.paths[row], with_thumbnail=True),
        range(len(index)),
        f"Grouping {one_line(index.name)}",
    ):
        if isinstance(outcome, str) or (outcome.facts[0] != index.files["hash"][row]).any():
            return None
        assert outcome.thumbnail is not None
        thumbnails[row] = outcome.thumbnail
    return thumbnails


def flawed(levels: Mapping[str, Levels], decoding: Decoding) -> dict[Flaw, list[str]]:
    paths = defaultdict(list)
    for path, image_levels in levels.items():
        if flaw := image_levels.flaw(decoding):
            paths[flaw].append(path)
    return dict(paths)


def emptied_domains(readable: Listing) -> list[str]:
    return [domain for domain, count in readable.domain_counts().items() if not count]


def warn_of_cut_short(paths: list[str]) -> None:
    if paths:
        log.warning(
            "%s cut short, and decoded as far as the data goes: %s",
            counted(len(paths), "image"),
            some(paths, 100),
        )


def unreadable_error(readable: Listing, reasons: Mapping[str, str]) -> DatasetError:
    found = f"Found {_unreadable_files(readable.root, reasons)}"
    if emptied := emptied_domains(readable):
        return DatasetError(f"{found}\nNo image of {some(emptied)} can be read. Fix them.")
    remove = "remove them" if readable.source.is_dir() else "delete their rows"
    return DatasetError(f"{found}\nFix them, {remove}, or leave them out with --skip-unreadable.")


def changes(
    index: Index, listing: Listing, *, rehash: bool = False, strict: bool = False
) -> list[str]:
    """How the dataset differs from its index, a line a file. Moving or touching is no change.

    Nor, unless `strict`, is a file that an earlier version's index could not hold: a warning names
    it. With `rehash`, no file is taken on trust.
    """
    is_lenient = index.stamps is None and not strict
    skipped = set(index.skipped)
    skipped_rows = [row for row, path in enumerate(listing.paths) if path in skipped]
    overlooked: set[str] = set()
    relabelled: set[str] = set()
    # Sets of half a million paths take seconds, and mostly there is no difference to name.
    if not _has_same_rows(index, listing.without(skipped_rows)):
        before, now = set(index.paths), set(listing.paths)
        # An indexed file that Pillow cannot open is still there, and is compared by its hash.
        unopened = {path for path, why in listing.left_out.items() if why == UNREADABLE_FORMAT}
        added, removed = now - before - skipped, before - now - unopened
        if is_lenient:
            overlooked = _overlooked(index, listing, added)
        if added - overlooked or removed:
            return _lines("added", added - overlooked) + _lines("removed", removed)
        differing = set(_labels(index)) ^ set(_labels(listing))
        relabelled = {path for path, *_ in differing} & before & now

    repaired: set[str] = set()
    for path in {listing.paths[row] for row in skipped_rows}:
        if isinstance(outcome := _read_facts(listing, path), _Examined):
            (overlooked if is_lenient and outcome.is_newly_readable else repaired).add(path)
    is_touched, is_restamped = suspects(index, listing.root)
    doubted = is_touched | is_restamped | rehash
    changed = {index.paths[row] for row in _changed(index, listing, doubted)}
    if overlooked and not (changed or relabelled or repaired):
        log.warning(
            f"The cache of {one_line(listing.name)} was built without "
            f"{counted(len(overlooked), 'image')} that can now be read: "
            f"{some(sorted(overlooked))}. To use them too, build it again."
        )
    return _lines("changed", changed) + _lines("relabelled", relabelled) + _lines("added", repaired)


def dark_images(index: Index, *, every: bool = False) -> list[str]:
    """Its 16-bit images, if it decodes them from a range that none of those fills.

    An index keeps no levels, and reading `every` file would hold up each run, so it takes a sample.
    """
    if index.decoding != "viewer":
        return []
    paths = [path for path in index.paths if not path.lower().endswith((".jpg", ".jpeg"))]
    sample = paths if every else paths[:: len(paths) // _SAMPLED_FOR_DARKNESS + 1]
    dark = []
    for path in (path for path in sample if is_deep(index.root / path)):
        outcome = _read_facts(index, path)
        if isinstance(outcome, _Examined) and outcome.levels.kind == "integer":
            if not is_partial_range(fitted_decoding(index.decoding, [outcome.levels])):
                return []
            dark.append(path)
    return dark


def _has_same_rows(index: Index, listing: Listing) -> bool:
    if index.parts is None or listing.parts is None:
        has_same_parts = index.parts is listing.parts
    else:
        has_same_parts = np.array_equal(index.parts, listing.parts)
    return (
        has_same_parts
        and (index.domains, index.classes) == (listing.domains, listing.classes)
        and np.array_equal(index.domain_ids, listing.domain_ids)
        and np.array_equal(index.labels, listing.labels)
        and index.paths == listing.paths
    )


def _overlooked(index: Index, listing: Listing, added: set[str]) -> set[str]:
    """Earlier versions took a folder's files by their suffixes, and a table's paths as spelt."""
    if not listing.source.is_dir():
        skipped = set(map(loose_path, index.skipped))
        return {path for path in added if loose_path(path) in skipped}
    if added and all(map(has_image_suffix, index.paths)):
        return {path for path in added if not has_image_suffix(path)}
    return set()


def _examine(
    listing: Listing, known: Iterable[Index], rehash: bool
) -> tuple[NDArray[np.void], Thumbnails | None, dict[int, str], dict[str, Levels]]:
    """Each row's facts and thumbnail, why any row cannot be read, and the levels of note."""
    files = np.zeros(len(listing), FILE_FACTS)
    thumbnails = None if is_known(listing) else np.zeros((len(listing), SIDE * SIDE), np.uint8)
    unread = np.ones(len(listing), bool)
    is_plain = listing.decoding == "plain"
    for index in known:
        if thumbnails is not None and index.thumbnails is None:
            continue
        if (index.root, index.decoding == "plain") == (listing.root, is_plain):
            for row, theirs in _unchanged(index, listing, np.flatnonzero(unread).tolist(), rehash):
                # An index keeps no levels, and those of the deep images decide the decoding.
                if is_plain or not is_deep(listing.root / listing.paths[row]):
                    files[row], unread[row] = index.files[theirs], False
                    if thumbnails is not None and index.thumbnails is not None:
                        thumbnails[row] = index.thumbnails[theirs]

    unreadable, levels = {}, {}
    for row, outcome in map_rows(
        lambda row: _read_facts(listing, listing.paths[row], with_thumbnail=thumbnails is not None),
        np.flatnonzero(unread).tolist(),
        f"Indexing {one_line(listing.name)}",
    ):
        if isinstance(outcome, str):
            unreadable[row] = outcome
            continue
        files[row] = outcome.facts
        if thumbnails is not None and outcome.thumbnail is not None:
            thumbnails[row] = outcome.thumbnail
        if outcome.levels.kind != "byte" or outcome.levels.flaw(listing.decoding):
            levels[listing.paths[row]] = outcome.levels
    return files, thumbnails, unreadable, levels


def _unreadable_files(root: Path, reasons: Mapping[str, str]) -> str:
    lines = [f"{counted(len(reasons), 'unreadable file')} in {root}:"]
    lines += (f"  {path}: {reason}" for path, reason in reasons.items())
    return "\n".join(map(one_line, lines))


def _read_facts(
    listing: Listing, relative: str, *, with_thumbnail: bool = False
) -> _Examined | str:
    """A file's facts, or why it cannot be read."""
    if relative in listing.unresolved:
        return listing.unresolved[relative]
    try:
        with opened_with_status(listing.root / relative) as (file, status):
            # At an eighth of its size a JPEG is still read to its end, in a fraction of the time.
            picture = decode(file, listing.decoding, at_least=DECODED_SIDE if with_thumbnail else 1)
            size, levels = (picture.width, picture.height), picture.levels()
            if picture.image.size != size and levels.flaw(listing.decoding):
                # Shrinking evens out fine detail, such as stars.
                levels = decode(file, listing.decoding, at_least=IN_FULL_UP_TO).levels()
            digest = content_hash(file)
    except UnreadableImageError as error:
        return error.reason
    facts = (digest, *size, picture.cut_short, status.st_size, status.st_mtime_ns)
    is_newly_readable = picture.has_large_metadata or math.prod(size) > _FORMER_MAX_PIXELS
    return _Examined(
        facts, levels, is_newly_readable, thumbnail(picture) if with_thumbnail else None
    )


def _has_hash(path: Path, expected: NDArray[np.uint8]) -> bool:
    try:
        with opened(path) as file:
            return np.array_equal(content_hash(file), expected)
    except UnreadableImageError:
        return False


def _changed(index: Index, listing: Listing, doubted: NDArray[np.bool_]) -> list[int]:
    """Those of the index's doubted rows whose files have another hash."""
    rehashed = map_rows(
        lambda row: _has_hash(listing.root / index.paths[row], index.files[row]["hash"]),
        np.flatnonzero(doubted).tolist(),
        f"Comparing {one_line(listing.name)}",
    )
    return [row for row, is_same in rehashed if not is_same]


def _unchanged(
    index: Index, listing: Listing, rows: list[int], rehash: bool
) -> Iterator[tuple[int, int]]:
    """Those of the listing's rows that the index has the facts of, each with its row there."""
    known_rows = {path: row for row, path in enumerate(index.paths)}
    rows = [row for row in rows if listing.paths[row] in known_rows]
    if not rows:
        return iter(())
    theirs = [known_rows[listing.paths[row]] for row in rows]
    is_same = np.zeros(len(index), bool)
    is_same[theirs] = True
    is_touched, is_restamped = suspects(index, listing.root)
    is_same &= ~is_touched  # read anew, for its new time
    is_same[_changed(index, listing, is_same if rehash else is_same & is_restamped)] = False
    return compress(zip(rows, theirs, strict=True), is_same[theirs])


def _labels(listing: Listing) -> Iterator[tuple[str, str, str, int | None]]:
    return zip(
        listing.paths,
        (listing.domains[domain] for domain in listing.domain_ids.tolist()),
        (listing.classes[label] for label in listing.labels.tolist()),
        [None] * len(listing) if listing.parts is None else listing.parts.tolist(),
        strict=True,
    )


def _lines(verb: str, paths: Iterable[str]) -> list[str]:
    return [f"{verb}: {one_line(path)}" for path in sorted(paths)]
