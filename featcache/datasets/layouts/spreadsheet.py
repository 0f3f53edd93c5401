"""A CSV with the columns path, domain and label, as a spreadsheet saves it."""

import csv
import os
import posixpath
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from featcache.datasets.layouts.found import Found, Row
from featcache.errors import DatasetError
from featcache.text import counted, some

_COLUMNS = ("path", "domain", "label")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read(source: Path) -> Found | None:
    if source.is_dir():
        return None
    try:
        with source.open(encoding="utf-8-sig", newline="") as file:
            numbered = dict(_numbered_rows(source, file))
    except UnicodeDecodeError as error:
        raise DatasetError(
            f"{source} is not UTF-8 text. A dataset is a folder, or a table saved as 'CSV UTF-8'."
        ) from error
    except csv.Error as error:
        raise DatasetError(f"{source} is not a readable CSV: {error}.") from error
    root = _root(source, [row.path for row in numbered.values()])
    rows = _once_each(source, ((line, _relative(row, root)) for line, row in numbered.items()))
    if rows and not any((root / row.path).exists() for row in rows):
        raise DatasetError(
            f"{source} lists {counted(len(rows), 'image')}, but none is in {root}: "
            f"{some([row.path for row in rows], 3)}. Paths are absolute, or start from the "
            "CSV's own folder."
        )
    return Found(root, rows)


def _find_header(source: Path, file: TextIO) -> _Header:
    """The header tells the delimiter, and whatever stands above it is a title."""
    first_line = ""
    for number, line in enumerate(islice(file, _HEADER_WITHIN), start=1):
        first_line = first_line or line.strip()
        for delimiter in _DELIMITERS:
            names = _as_names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if set(_COLUMNS) <= set(names):
                if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise DatasetError(f"{source} has two columns named {twice[0]}. Keep one.")
                return _Header(number, delimiter, names)
    raise DatasetError(
        f"{source} has no header with the columns path, domain and label in its first "
        f"{_HEADER_WITHIN} lines. It starts with {first_line[:100]!r}."
    )


def _as_names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _numbered_rows(source: Path, file: TextIO) -> Iterator[tuple[int, Row]]:
    header = _find_header(source, file)
    places = [header.names.index(name) for name in _COLUMNS]
    records = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)
    for cells in records:
        line = header.line + records.line_num
        values = [cells[place].strip() if place < len(cells) else "" for place in places]
        if not any(values) or tuple(_as_names(values)) == _COLUMNS:  # or the header again
            continue
        if fault := _fault(values, surplus=cells[len(header.names) :]):
            shown = header.delimiter.join(cells)[:200]
            raise DatasetError(f"{source}, line {line}, {fault}: {shown!r}. Fix or delete it.")
        path, domain, label = values
        yield line, Row(posixpath.normpath(path.replace("\\", "/")), domain, label)


def _fault(values: list[str], surplus: list[str]) -> str | None:
    if lacking := [name for name, value in zip(_COLUMNS, values, strict=True) if not value]:
        return f"has no {' or '.join(lacking)}"
    if any(cell.strip() for cell in surplus):
        return "has more cells than the header (a name that holds the delimiter needs quotes)"
    if any(mark in value for value in values for mark in "\n\r\0"):
        return "has a line break or a null inside a cell (is a quote left open?)"
    return None


def _once_each(source: Path, numbered: Iterator[tuple[int, Row]]) -> list[Row]:
    """Drop repeated rows, which would put one image in both training and validation."""
    seen: dict[str, tuple[int, Row]] = {}
    for line, row in numbered:
        first_line, first = seen.setdefault(row.path, (line, row))
        if first != row:
            raise DatasetError(
                f"{source} lists {row.path} as {first.domain}/{first.label} on line {first_line} "
                f"and as {row.domain}/{row.label} on line {line}. Keep one."
            )
    return [row for _, row in seen.values()]


def _root(source: Path, paths: list[str]) -> Path:
    if paths and all(map(posixpath.isabs, paths)):
        return Path(posixpath.commonpath([posixpath.dirname(path) for path in paths]))
    return source.parent


def _relative(row: Row, root: Path) -> Row:
    """No absolute path enters an index, so the dataset stays the same wherever it is moved."""
    if not posixpath.isabs(row.path):
        return row
    # ".." leaves the folder that a link points to, not the one that holds the link.
    start = root if Path(row.path).is_relative_to(root) else root.resolve()
    return row._replace(path=os.path.relpath(row.path, start))
