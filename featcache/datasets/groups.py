"""Images that must stay on one side of a split: copies, frames of a burst, a patient's rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.catalogue import bare
from featcache.datasets.index import Index
from featcache.datasets.indexer import read_thumbnails
from featcache.datasets.layouts.table_columns import EMPTY, GROUP_COLUMNS
from featcache.datasets.own_split import sites_of
from featcache.datasets.thumbnails import Numbers, Thumbnails, join_frames, merged
from featcache.errors import SettingsError, one_line
from featcache.settings import nearest
from featcache.text import some

_THRESHOLDS = (0.95, 0.98, 0.99, 0.995, 0.999)
_SHAKEN = 0.85  # frames that lie a few percent apart, as from a hand-held camera
_RESAVED = 0.998
_LONGEST_BURST = 10  # a longer one that is most of its class is taken for a fixed camera


@dataclass(frozen=True, eq=False)
class Groups:
    numbers: Numbers  # of each row, from 0
    keys: NDArray[np.uint64]  # of each group; other groups, paths and labels do not change it
    warnings: list[str]


def groups_of(index: Index, group_by: str | None = None, *, copies_only: bool = False) -> Groups:
    """Identical files, near-identical frames of one class and site, and a table's groups.

    `copies_only` leaves out the table's groups, and shaken frames, which may be mere look-alikes.
    Give a cache's index as `current_index` has it.
    """
    columns = [] if copies_only else _group_columns(index, group_by)
    contents = content_keys(index)
    numbers = np.unique(contents, return_inverse=True)[1]
    names = np.full(len(index), EMPTY, np.uint64)
    for cells in columns:
        rows = np.flatnonzero(cells != EMPTY)
        numbers = _joined_by(numbers, rows, cells[rows])
        names = np.where(names == EMPTY, cells, names)
    thumbnails = read_thumbnails(index) if index.thumbnails is None else index.thumbnails
    if thumbnails is None:
        warnings = [
            f"The cache of {one_line(index.name)} holds no thumbnails, and its images are not "
            f"in {one_line(index.root)}, so near-identical frames may fall on both sides of the "
            "split. Name their place with --dataset."
        ]
    else:
        numbers, warnings = _with_frames(index, thumbnails, numbers, shaken=not copies_only)

    # A patient's name outlasts any of the photos. Else the lowest hash stands for the group.
    keys = np.where(names == EMPTY, contents, names)
    order = np.lexsort((keys, names == EMPTY, numbers))
    firsts = order[np.unique(numbers[order], return_index=True)[1]]
    by_key = np.argsort(keys[firsts], kind="stable")
    return Groups(np.argsort(by_key)[numbers], keys[firsts][by_key], warnings)


def content_keys(index: Index) -> NDArray[np.uint64]:
    return np.ascontiguousarray(index.files["hash"][:, :8]).view("<u8").ravel()


def _group_columns(index: Index, group_by: str | None) -> list[NDArray[np.uint64]]:
    columns = index.columns or {}
    wanted = [bare(group_by.strip())] if group_by is not None else GROUP_COLUMNS
    found = [cells for one in wanted for name, cells in columns.items() if bare(name) == one]
    if found or group_by is None:
        return found
    source = one_line(index.source)
    if index.columns is None:
        raise SettingsError(
            f"--group-by names a column of a table, and {source} is no table, or is not there. "
            "Give --dataset a CSV with that column."
        )
    raise SettingsError(
        f"--group-by must name a column of {source} other than its path, domain and label "
        f"({one_line(some(list(columns))) or 'it has none'}), not {group_by!r}."
        + nearest(group_by, list(columns))
    )


def _joined_by(numbers: Numbers, rows: Numbers, values: NDArray[Any]) -> Numbers:
    """Those of the `rows` that have one value become one group."""
    _, firsts, same = np.unique(values, return_index=True, return_inverse=True)
    return merged(numbers, np.stack([numbers[rows], numbers[rows[firsts[same]]]]))


def _with_frames(
    index: Index, thumbnails: Thumbnails, numbers: Numbers, *, shaken: bool
) -> tuple[Numbers, list[str]]:
    sites = sites_of(index)
    cells = _rows_by(index, index.labels, sites)
    found = [_frames(thumbnails[rows], numbers[rows], _LONGEST_BURST, shaken) for rows in cells]
    if not any(frames.max() for frames, _ in found):  # each class is one group, however small
        found = [_frames(thumbnails[rows], numbers[rows], 1, shaken) for rows in cells]
    numbers = _joined_within(numbers, cells, [frames for frames, _ in found])
    if (sites != sites[0]).any():
        classes = _rows_by(index, index.labels)
        copies = [_resaved(thumbnails[rows], numbers[rows]) for rows in classes]
        numbers = _joined_within(numbers, classes, copies)

    tightened = {
        _cell_name(index, rows[0]): threshold
        for rows, (_, threshold) in zip(cells, found, strict=True)
        if threshold != _THRESHOLDS[0]
    }
    if not tightened:
        return numbers, []
    limits = [f"{name} ({threshold or 'identical files'})" for name, threshold in tightened.items()]
    return numbers, [
        "Most images of a class look alike, as from a fixed camera, so the threshold for "
        f"near-identical frames is tightened from {_THRESHOLDS[0]}: {one_line(some(limits, 4))}. "
        "If they are frames of one scene, a table's group column keeps them together."
    ]


def _frames(
    thumbnails: Thumbnails, groups: Numbers, burst: int, shaken: bool
) -> tuple[Numbers, float | None]:
    """The groups of one class and site, at the first threshold at which none swallows it."""
    groups = np.unique(groups, return_inverse=True)[1]
    most = max(len(groups) // 2, burst - 1 + int(np.bincount(groups).max()))
    for threshold in _THRESHOLDS:
        if (frames := join_frames(thumbnails, groups, threshold, most)) is not None:
            is_varied = threshold == _THRESHOLDS[0]
            return _with_shaken(thumbnails, frames) if shaken and is_varied else frames, threshold
    return groups, None


def _with_shaken(thumbnails: Thumbnails, frames: Numbers) -> Numbers:
    """The looser threshold joins look-alikes too, so it counts only where it makes a burst."""
    joined = join_frames(thumbnails, frames, _SHAKEN, most=len(frames))
    assert joined is not None
    is_burst = np.bincount(joined)[joined] <= min(_LONGEST_BURST, len(frames) // 2)
    return np.unique(np.where(is_burst, joined, frames + len(frames)), return_inverse=True)[1]


def _resaved(thumbnails: Thumbnails, groups: Numbers) -> Numbers:
    """Across sites only one picture, saved anew, is joined: a scene in other light is no copy."""
    groups = np.unique(groups, return_inverse=True)[1]
    most = max(len(groups) // 2, _LONGEST_BURST + int(np.bincount(groups).max()))
    joined = join_frames(thumbnails, groups, _RESAVED, most, lit_alike=True)
    return groups if joined is None else joined


def _rows_by(index: Index, *columns: NDArray[np.int32]) -> list[Numbers]:
    """Those that agree in the columns, in the order of their content, which no renaming changes."""
    keys: list[NDArray[Any]] = [content_keys(index), *columns]
    order = np.lexsort(keys)
    is_new = np.diff(np.stack(columns)[:, order]).any(axis=0)
    return np.split(order, np.flatnonzero(is_new) + 1)


def _joined_within(numbers: Numbers, cells: list[Numbers], groups: list[Numbers]) -> Numbers:
    """`groups` numbers the rows of each cell by themselves."""
    apart = [cell * len(numbers) + own for cell, own in enumerate(groups)]
    return _joined_by(numbers, np.concatenate(cells), np.concatenate(apart))


def _cell_name(index: Index, row: int) -> str:
    label = index.labels[row]
    name = index.classes[label] if label >= 0 else "unlabelled"
    return f"{index.domains[index.domain_ids[row]]}/{name}"
