"""The rows of a CSV as a spreadsheet saves it, or of a list of `path label` with no header."""

import csv
import posixpath
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from featcache.datasets.catalogue import bare
from featcache.datasets.folders import has_image_suffix
from featcache.datasets.layouts.found import LabelledPath
from featcache.datasets.layouts.table_columns import GROUP_COLUMNS, SPLIT_COLUMN
from featcache.errors import DatasetError
from featcache.text import cell_text, is_error_value, is_missing_mark

_SITES = (
    *("camera", "scanner", "device", "hospital", "clinic", "center", "centre", "factory"),
    *("location", "region", "source"),
)
# A column's names, in ranks: `file_name` beside `id` is the path, and `path` beside either.
_COLUMNS = {
    "path": (
        ["path"],
        ["filepath", "imagepath", "imgpath"],
        ["filename", "file", "imagename", "imagefile", "image", "img"],
        ["imageid", "imgid"],
        ["id"],
    ),
    "domain": (
        ["domain"],
        ["domainname", "environment", "env"],
        ["domainid"],
        *([f"site{ending}"] for ending in ("", "name", "id")),
        [f"{site}{ending}" for site in _SITES for ending in ("", "name", "id")],
    ),
    "label": (
        ["label"],
        ["labelname", "classname", "class", "category"],
        ["labelid", "classid", "target"],
    ),
}
# Columns that hold no domain: a path's or a label's other names, the split's, and predictions'.
_NO_DOMAINS = {
    *(name for column in ("path", "label") for rank in _COLUMNS[column] for name in rank),
    *("", "predicted", "probability", "confidence", "top"),
    *(*GROUP_COLUMNS, SPLIT_COLUMN),
}
_CODE = re.compile(r"[A-Z]{2,5}")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines


class LabelledTableError(DatasetError):
    """A table that was read as one without labels may have some."""


class CsvContent(NamedTuple):
    rows: dict[int, LabelledPath]  # by line; the domains are empty where the table gives none
    has_header: bool
    columns: dict[str, dict[int, str]]  # the others' cells that hold something, by name and line
    unclear: list[str]  # without a domain column, those that might be one


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    places: dict[str, int]  # by column
    unclear: list[str]


def read_csv(source: Path, unlabelled: str | None = None) -> CsvContent:
    """With `unlabelled`, the table must give no label, and each row gets that one."""
    try:
        with source.open(encoding="utf-8-sig", newline="") as file:
            if header := _find_header(source, file, needs_label=not unlabelled):
                return _below_header(source, file, header, unlabelled)
            file.seek(0)
            listed = _bare_paths(file, unlabelled) if unlabelled else _headerless(source, file)
            rows = _as_text(source, dict(listed))
            return CsvContent(rows, has_header=False, columns={}, unclear=[])
    except UnicodeDecodeError as error:
        raise DatasetError(
            f"{source} is not UTF-8 text. A dataset is a folder, or a table saved as 'CSV UTF-8'."
        ) from error
    except csv.Error as error:
        raise DatasetError(f"{source} is not a readable CSV: {error}.") from error


def _find_header(source: Path, file: TextIO, *, needs_label: bool) -> _Header | None:
    """The header tells the delimiter, and whatever stands above it is a title."""
    doubtful = None
    for number, line in enumerate(islice(file, _HEADER_WITHIN), start=1):
        for delimiter in _DELIMITERS:
            names = _as_names(_cells(line, delimiter))
            fitting = {column: _fitting(column, names) for column in _COLUMNS}
            if not fitting["path"] or (needs_label and not fitting["label"]):
                continue
            others = [name for name in names if bare(name) not in _NO_DOMAINS]
            unclear = [] if fitting["domain"] else others
            for column, places in fitting.items():
                if len(places) > 1:
                    both = " and ".join(dict.fromkeys(names[place] for place in places))
                    raise DatasetError(
                        f"{source} has two columns named {both}. Name just one {column}."
                    )
            first = {column: places[0] for column, places in fitting.items() if places}
            header = _Header(number, delimiter, names, first, unclear)
            if not unclear:
                return header
            doubtful = doubtful or header
    if doubtful:
        file.seek(0)
        for _ in range(doubtful.line):
            next(file)
    return doubtful


def _fitting(column: str, names: list[str]) -> list[int]:
    for rank in _COLUMNS[column]:
        if places := [place for place, name in enumerate(names) if bare(name) in rank]:
            return [place for place in places if names[place] == column] or places
    return []


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _as_names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _below_header(
    source: Path, file: TextIO, header: _Header, unlabelled: str | None
) -> CsvContent:
    others = {
        place: name
        for place, name in enumerate(header.names)
        if name and place not in header.places.values()
    }
    rows = {}
    columns: dict[str, dict[int, str]] = {name: {} for name in others.values()}
    titles = [header.names[place] for place in header.places.values()]
    records = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)
    for cells in records:
        line = header.line + records.line_num
        values = {
            column: cells[place].strip() if place < len(cells) else ""
            for column, place in header.places.items()
        }
        is_empty = all(not value or is_missing_mark(value) for value in values.values())
        if is_empty or _as_names(list(values.values())) == titles:
            continue
        if unlabelled:
            if values.get("label") and not is_missing_mark(values["label"]):
                raise LabelledTableError(f"{source}, line {line}, has a label.")
            values["label"] = unlabelled
        if fault := _fault(values, surplus=cells[len(header.names) :]):
            shown = header.delimiter.join(cells)[:200]
            raise DatasetError(f"{source}, line {line}, {fault}: {shown!r}. Fix or delete it.")
        rows[line] = LabelledPath(values["path"], values.get("domain", ""), values["label"])
        for place, cell in enumerate(map(str.strip, cells)):
            if place in others and cell and not is_missing_mark(cell):
                columns[others[place]].setdefault(line, cell_text(cell))
    return CsvContent(_as_text(source, rows), True, columns, header.unclear)


def _bare_paths(file: TextIO, label: str) -> Iterator[tuple[int, LabelledPath]]:
    for number, line in enumerate(file, start=1):
        path = line.strip().strip('"')
        if has_image_suffix(path):
            yield number, LabelledPath(path, "", label)
        elif path and not path.startswith("#"):
            raise LabelledTableError(f"Line {number} is not just an image's path.")


def _headerless(source: Path, file: TextIO) -> Iterator[tuple[int, LabelledPath]]:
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
        if not pair or (is_numbered and not _is_number(pair[1])) or "\0" in line:
            raise DatasetError(
                f"{source}, line {number}, is not a path and a label: {line[:200]!r}. "
                "Fix or delete it."
            )
        yield number, LabelledPath(pair[0], "", pair[1])


def _is_number(cell: str) -> bool:
    return cell_text(cell).removeprefix("-").isdecimal()


def _as_text(source: Path, cells: dict[int, LabelledPath]) -> dict[int, LabelledPath]:
    """Refuses a mark for a missing value as an empty cell is, unless it shows to be a name."""
    domains = {row.domain for row in cells.values()}
    # Beside EU or APAC, it is North America.
    has_codes = any(_CODE.fullmatch(name) and not is_missing_mark(name) for name in domains)
    rows = {}
    for line, row in cells.items():
        path = _normal(cell_text(row.path))
        for column, cell in (("path", row.path), ("domain", row.domain), ("label", row.label)):
            if not is_missing_mark(cell) or cell in path.split("/")[:-1]:
                continue
            if (column, cell) == ("domain", "NA") and has_codes:
                continue
            as_name = "" if is_error_value(cell) else f" If it is a name, write it as '{cell}."
            raise DatasetError(
                f"{source}, line {line}, has no {column}: {cell} marks a missing value. "
                f"Fix or delete that line.{as_name}"
            )
        rows[line] = LabelledPath(path, cell_text(row.domain), cell_text(row.label))
    return rows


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
