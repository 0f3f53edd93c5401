"""A table's columns beside path, domain and label: the user's split, and what may group rows."""

import re
import unicodedata
from collections.abc import Mapping

import numpy as np
import xxhash
from numpy.typing import NDArray

from featcache.datasets.catalogue import bare
from featcache.datasets.own_split import UNCLEAR, UNMARKED, parts_named

GROUP_COLUMNS = [name + ending for name in ("group", "patient", "subject") for ending in ("", "id")]
SPLIT_COLUMN = "split"
EMPTY = 0
_WHOLE_NUMBER = re.compile(r"0*(\d+?)(\.0+)?")

Columns = Mapping[str, Mapping[str, str]]  # by name, then by path; an empty cell has no entry


def hashed(columns: Columns, paths: list[str]) -> dict[str, NDArray[np.uint64]]:
    """Caches are shared, so they keep which cells are equal, and not a patient's name."""
    return {
        name: np.array(
            [_hash(cells[path]) if path in cells else EMPTY for path in paths], np.uint64
        )
        for name, cells in columns.items()
    }


def marked(columns: Columns, paths: list[str]) -> NDArray[np.int8] | None:
    """Each path's part, if the table has a split column with something in it."""
    cells = next((cells for name, cells in columns.items() if bare(name) == SPLIT_COLUMN), None)
    if not cells:
        return None
    parts = parts_named(set(cells.values()))
    marks = [parts.get(cells[path], UNCLEAR) if path in cells else UNMARKED for path in paths]
    return np.array(marks, np.int8)


def _hash(cell: str) -> int:
    text = unicodedata.normalize("NFKC", cell).casefold()
    if number := _WHOLE_NUMBER.fullmatch(text):  # Excel saves 007 as 7, and pandas 7 as 7.0
        text = number[1]
    return xxhash.xxh3_64_intdigest(text.encode())
