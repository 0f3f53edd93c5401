"""The rows of a CSV as a spreadsheet saves it, or of a list of `path label` with no header."""

import csv
import posixpath
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from featcache.datasets.catalogue import bare
from featcache.datasets.folders import has_image_suffix
from featcache.datasets.layouts.found import Row
from featcache.errors import DatasetError

# A column's names, in ranks: `file_name` beside `id` is the path, and `path` beside either.
_COLUMNS = {
    "path": (
        ["path"],
        ["filepath", "imagepath", "imgpath"],
        ["filename", "file", "imagename", "imagefile", "image", "img"],
        ["imageid", "imgid"],
        ["id"],
    ),
    "domain": (["domain"], ["domainname", "environment", "env"], ["domainid"]),
    "label": (
        ["label"],
        ["labelname", "classname", "class", "category"],
        ["labelid", "classid", "target"],
    ),
}
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines


class Table(NamedTuple):
    rows: dict[int, Row]  # by line; the domains are empty where the table gives none
    has_header: bool


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    places: dict[str, int]  # by column


def read_table(source: Path) -> Table:
    try:
        with source.open(encoding="utf-8-sig", newline="") as file:
            if header := _find_header(source, file):
                return Table(dict(_below_header(source, file, header)), has_header=True)
            file.seek(0)
            return Table(dict(_headerless(source, file)), has_header=False)
    except UnicodeDecodeError as error:
        raise DatasetError(
            f"{source} is not UTF-8 text. A dataset is a folder, or a table saved as 'CSV UTF-8'."
        ) from error
    except csv.Error as error:
        raise DatasetError(f"{source} is not a readable CSV: {error}.") from error


def _find_header(source: Path, file: TextIO) -> _Header | None:
    """The header tells the delimiter, and whatever stands above it is a title."""
    for number, line in enumerate(islice(file, _HEADER_WITHIN), start=1):
        for delimiter in _DELIMITERS:
            names = _as_names(_cells(line, delimiter))
            fitting = {column: _fitting(column, names) for column in _COLUMNS}
            # With other columns at hand, one of them may be the domain under a name of its own.
            is_bare = sum(map(bool, names)) == 2
            if not (fitting["path"] and fitting["label"] and (fitting["domain"] or is_bare)):
                continue
            for column, places in fitting.items():
                if len(places) > 1:
                    both = " and ".join(dict.fromkeys(names[place] for place in places))
                    raise DatasetError(
                        f"{source} has two columns named {both}. Name just one {column}."
                    )
            first = {column: places[0] for column, places in fitting.items() if places}
            return _Header(number, delimiter, names, first)
    return None


def _fitting(column: str, names: list[str]) -> list[int]:
    for rank in _COLUMNS[column]:
        if places := [place for place, name in enumerate(names) if bare(name) in rank]:
            return [place for place in places if names[place] == column] or places
    return []


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _as_names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _below_header(source: Path, file: TextIO, header: _Header) -> Iterator[tuple[int, Row]]:
    titles = [header.names[place] for place in header.places.values()]
    records = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)
    for cells in records:
        line = header.line + records.line_num
        values = {
            column: cells[place].strip() if place < len(cells) else ""
            for column, place in header.places.items()
        }
        if not any(values.values()) or _as_names(list(values.values())) == titles:
            continue
        if fault := _fault(values, surplus=cells[len(header.names) :]):
            shown = header.delimiter.join(cells)[:200]
            raise DatasetError(f"{source}, line {line}, {fault}: {shown!r}. Fix or delete it.")
        yield line, Row(_normal(values["path"]), values.get("domain", ""), values["label"])


def _headerless(source: Path, file: TextIO) -> Iterator[tuple[int, Row]]:
    stripped = enumerate((line.strip() for line in file), start=1)
    lines = {number: line for number, line in stripped if line.strip(_DELIMITERS)}
    listed = {number: line for number, line in lines.items() if not line.startswith("#")}
    first = next(iter(listed.values()), "")
    for delimiter in (*_DELIMITERS, " "):
        if (pair := _pair(first, delimiter)) and _is_entry(*pair):
            break
    else:
        raise DatasetError(
            f"{source} has no header with the columns path, domain and label in its first "
            f"{_HEADER_WITHIN} lines, and is no list of `path label`. It starts with "
            f"{first[:100]!r}. Name those columns in its first line."
        )
    is_numbered = pair[1].isdecimal()
    for number, line in listed.items():
        pair = _pair(line, delimiter)
        if not pair or (is_numbered and not pair[1].isdecimal()) or "\0" in line:
            raise DatasetError(
                f"{source}, line {number}, is not a path and a label: {line[:200]!r}. "
                "Fix or delete it."
            )
        yield number, Row(_normal(pair[0]), "", pair[1])


def _pair(line: str, delimiter: str) -> tuple[str, str] | None:
    cells = line.rsplit(maxsplit=1) if delimiter == " " else _cells(line, delimiter)
    cells = [cell.strip().strip('"') for cell in cells if cell.strip()]
    return (cells[0], cells[1]) if len(cells) == 2 and not has_image_suffix(cells[1]) else None


def _is_entry(path: str, label: str) -> bool:
    """`day/cat/0.jpg 0 1` has a third column, not a path that ends in 0."""
    is_id = label.isdecimal() and "/" in _normal(path) and len(path.split()) == 1
    return has_image_suffix(path) or is_id


def _normal(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/").removeprefix("file://"))


def _fault(values: dict[str, str], surplus: list[str]) -> str | None:
    if lacking := [name for name, value in values.items() if not value]:
        return f"has no {' or '.join(lacking)}"
    if any(cell.strip() for cell in surplus):
        return "has more cells than the header (a name that holds the delimiter needs quotes)"
    if any(mark in value for value in values.values() for mark in "\n\r\0"):
        return "has a line break or a null inside a cell (is a quote left open?)"
    return None
