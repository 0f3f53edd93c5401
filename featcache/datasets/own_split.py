"""The split that a user made: a table's `split` column, or train, valid and test folders."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.catalogue import bare
from featcache.datasets.index import PARTS, Listing
from featcache.errors import DatasetError, one_line

TRAIN, VALIDATION, TEST = map(PARTS.index, ("train", "val", "test"))
UNMARKED = -1
UNCLEAR = -2  # a cell that names no part

_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|eval|test(ing)?)(set|data|images|20\d\d)?")
_RARER_NAMES = {
    **dict.fromkeys(("dev", "crossval", "validate"), VALIDATION),
    **dict.fromkeys(("holdout", "heldout"), TEST),
}


def is_split(name: str) -> bool:
    return bool(_SPLIT.fullmatch(bare(name)))


def split_names(names: Collection[str]) -> dict[str, str]:
    """Those that name a split, each with the word that says so.

    Also `seg_train` beside `seg_test`, or `test1` beside `train`; not a lone `toy_train`.
    """
    alike: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        words = re.findall(r"[^\W\d_]+", name.casefold())
        if split := next(filter(is_split, words), None):
            alike[tuple(word for word in words if word != split)][name] = split
    found = {name: bare(name) for name in names if is_split(name)}
    for group in alike.values():
        if len(set(group.values())) > 1:
            found |= group
    return dict(sorted(found.items()))


def parts_named(names: Collection[str]) -> dict[str, int]:
    """The part that each of these names stands for, if any."""
    words = split_names(names)
    parts = {name: _RARER_NAMES[bare(name)] for name in names if bare(name) in _RARER_NAMES}
    for start, part in (("train", TRAIN), ("val", VALIDATION), ("test", TEST)):
        parts |= {name: part for name, word in words.items() if word.startswith(start)}
    # "eval" is the test, unless there is another.
    part = VALIDATION if TEST in parts.values() else TEST
    return parts | {name: part for name, word in words.items() if word.startswith("eval")}


def marks_of(listing: Listing) -> NDArray[np.int8]:
    """Each row's part as the user marked it, or `UNMARKED`."""
    if listing.marks is None:
        return _folder_marks(listing)
    if len(unclear := np.flatnonzero(listing.marks == UNCLEAR)):
        raise DatasetError(
            f"In {one_line(listing.source)}, the split of {one_line(listing.paths[unclear[0]])} is "
            "none of train, valid and test. Write one of those or nothing, or rename the column."
        )
    return listing.marks


def marked_counts(listing: Listing) -> dict[str, int]:
    """The number of images in each part of the user's own split."""
    marks = marks_of(listing)
    counts = np.bincount(marks[marks != UNMARKED]).tolist()
    return {part: count for part, count in zip(PARTS, counts, strict=False) if count}


def sites_of(listing: Listing) -> NDArray[np.int32]:
    """Each row's domain, where `train/<class>` and `test/<class>` count as one."""
    numbers = [listing.domains.index(name) for name in _telling_parts(listing.domains)]
    return np.where(np.isin(listing.domain_ids, numbers), -1, listing.domain_ids).astype(np.int32)


def _telling_parts(names: Collection[str]) -> dict[str, int]:
    """One such name alone is no split: a site may be called `test`."""
    parts = parts_named(names)
    return parts if len(set(parts.values())) > 1 else {}


def _folder_marks(listing: Listing) -> NDArray[np.int8]:
    """From the paths alone, so that the cache of any release tells them without its images."""
    folders = (path.rpartition("/")[0] for path in listing.paths)
    places = list(zip(folders, listing.labels.tolist(), strict=True))
    above = {
        (folder, label): _above_class(folder, listing.classes[label])
        for folder, label in set(places)
    }
    parts = _telling_parts({name for names in above.values() for name in names})
    # In two such folders, a test overrules validation, and that overrules training.
    marks = {
        place: max((parts.get(name, UNMARKED) for name in names), default=UNMARKED)
        for place, names in above.items()
    }
    return np.array([marks[place] for place in places], np.int8)


def _above_class(folder: str, label: str) -> list[str]:
    """A class may well be "train" or "test", and so may a folder inside a class."""
    names = folder.split("/")
    places = [place for place, name in enumerate(names) if _folded(name) == _folded(label)]
    return names[: places[-1]] if places else names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()
