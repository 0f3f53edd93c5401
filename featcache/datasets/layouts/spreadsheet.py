"""A CSV of images as a spreadsheet saves it, or a list of `path label` with no header."""

import csv
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from featcache.datasets.catalogue import bare
from featcache.datasets.folders import has_image_suffix, subfolders
from featcache.datasets.layouts.class_folders import is_split
from featcache.datasets.layouts.file_names import PathResolver
from featcache.datasets.layouts.found import FoundImages, LabelledPath
from featcache.errors import DatasetError
from featcache.text import cell_text, counted, is_error_value, is_missing_mark, some

_TRIED = 100  # rows, in each folder that the paths might start from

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
# Columns that hold no domain: a path's or a label's other names, and those of `dccl predict`.
_NO_DOMAINS = {
    *(name for column in ("path", "label") for rank in _COLUMNS[column] for name in rank),
    *("", "predicted", "probability", "confidence", "top"),
}
_CODE = re.compile(r"[A-Z]{2,5}")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines


def read(source: Path) -> FoundImages | None:
    if source.is_dir():
        return None
    cells, has_header = _read_csv(source)
    numbered = _as_text(source, cells)
    if not numbered:
        return FoundImages(source.parent, [])
    root = _root(source, [row.path for row in numbered.values()])
    numbered = {line: _relative(row, root) for line, row in numbered.items()}
    found = FoundImages(root, [])
    numbered = _with_files(source, numbered, found)
    numbered = _with_domains(source, numbered, found)
    if not has_header and all(row.label.isdecimal() for row in numbered.values()):
        numbered = _with_class_names(numbered, found)
    found.rows = _once_each(source, numbered)
    return found


class CsvContent(NamedTuple):
    rows: dict[int, LabelledPath]  # by line; the domains are empty where the table gives none
    has_header: bool


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    places: dict[str, int]  # by column


def _read_csv(source: Path) -> CsvContent:
    try:
        with source.open(encoding="utf-8-sig", newline="") as file:
            if header := _find_header(source, file):
                return CsvContent(dict(_below_header(source, file, header)), has_header=True)
            file.seek(0)
            return CsvContent(dict(_headerless(source, file)), has_header=False)
    except UnicodeDecodeError as error:
        raise DatasetError(
            f"{source} is not UTF-8 text. A dataset is a folder, or a table saved as 'CSV UTF-8'."
        ) from error
    except csv.Error as error:
        raise DatasetError(f"{source} is not a readable CSV: {error}.") from error


def _find_header(source: Path, file: TextIO) -> _Header | None:
    """The header tells the delimiter, and whatever stands above it is a title."""
    refusal = None
    for number, line in enumerate(islice(file, _HEADER_WITHIN), start=1):
        for delimiter in _DELIMITERS:
            names = _as_names(_cells(line, delimiter))
            fitting = {column: _fitting(column, names) for column in _COLUMNS}
            if not (fitting["path"] and fitting["label"]):
                continue
            others = [name for name in names if bare(name) not in _NO_DOMAINS]
            if others and not fitting["domain"]:  # one may be the domain, under a name of its own
                refusal = refusal or DatasetError(
                    f"{source} has no column named domain or site, and it is unclear whether one "
                    f"of its others holds the domains: {some(others)}. Rename that one to domain. "
                    "If none does, delete them."
                )
                continue
            for column, places in fitting.items():
                if len(places) > 1:
                    both = " and ".join(dict.fromkeys(names[place] for place in places))
                    raise DatasetError(
                        f"{source} has two columns named {both}. Name just one {column}."
                    )
            first = {column: places[0] for column, places in fitting.items() if places}
            return _Header(number, delimiter, names, first)
    if refusal:
        raise refusal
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


def _below_header(
    source: Path, file: TextIO, header: _Header
) -> Iterator[tuple[int, LabelledPath]]:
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
        if fault := _fault(values, surplus=cells[len(header.names) :]):
            shown = header.delimiter.join(cells)[:200]
            raise DatasetError(f"{source}, line {line}, {fault}: {shown!r}. Fix or delete it.")
        yield line, LabelledPath(values["path"], values.get("domain", ""), values["label"])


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


def _root(source: Path, paths: list[str]) -> Path:
    if all(map(posixpath.isabs, paths)):
        return Path(posixpath.commonpath([posixpath.dirname(path) for path in paths]))
    return source.parent


def _relative(row: LabelledPath, root: Path) -> LabelledPath:
    """No absolute path enters an index, so the dataset stays the same wherever it is moved."""
    if not posixpath.isabs(row.path):
        return row
    # ".." leaves the folder that a link points to, not the one that holds the link.
    start = root if Path(row.path).is_relative_to(root) else root.resolve()
    return row._replace(path=os.path.relpath(row.path, start))


def _with_files(
    source: Path, numbered: dict[int, LabelledPath], found: FoundImages
) -> dict[int, LabelledPath]:
    """A path that names no file, or no one file, stays as it is spelt, and will be unreadable."""
    paths = list(dict.fromkeys(row.path for row in numbered.values()))
    resolver = PathResolver(found.root)
    matches = {path: resolver.find(path) for path in paths}
    if not any(matches.values()):
        resolver = _elsewhere(source, paths, found.root)
        matches = {path: resolver.find(path) for path in paths}
        found.root = resolver.root
        found.warnings.append(f"The paths in {source} are taken to start from {found.root}.")
    owners = {row.path: row for row in numbered.values() if matches[row.path] == [row.path]}
    resolved = dict(numbered)
    for line, row in numbered.items():
        files = matches[row.path]
        if len(files) > 1:
            found.unresolved[row.path] = f"it could be any of {some(files)}; write its exact name"
        elif files and files != [row.path]:
            meant = row._replace(path=files[0])
            if owners.setdefault(meant.path, meant) == meant:
                resolved[line] = meant
            else:
                found.unresolved[row.path] = f"it is absent, and another row labels {meant.path}"
    return resolved


def _elsewhere(source: Path, paths: list[str], root: Path) -> PathResolver:
    """Lists often lie beside the folder of images, or in a folder of lists."""
    home = source.parent
    places = [*subfolders(home), home.parent, home.parent / "images"] if root == home else []
    resolvers = [PathResolver(place) for place in dict.fromkeys(places)]
    fitting = [resolver for resolver in resolvers if any(map(resolver.find, paths[:_TRIED]))]
    if len(fitting) > 1:
        raise DatasetError(
            f"The paths in {source} could start from any of "
            f"{some([str(resolver.root) for resolver in fitting])}. "
            "Move the table into the right one."
        )
    if not fitting:
        raise DatasetError(
            f"{source} lists {counted(len(paths), 'image')}, but none is in {root}: "
            f"{some(paths, 3)}. Paths are absolute, or start from the table's own folder."
        )
    return fitting[0]


def _with_domains(
    source: Path, numbered: dict[int, LabelledPath], found: FoundImages
) -> dict[int, LabelledPath]:
    """A domain is the first folder in which paths differ, unless that is a split or a class."""
    rows = numbered.values()
    if all(row.domain for row in rows):
        return numbered
    folders = {line: row.path.split("/")[:-1] for line, row in numbered.items()}
    depth = max(map(len, folders.values()))
    domain = source.stem if found.root == source.parent else found.root.name
    for level in range(depth):
        names = {line: "".join(parts[level : level + 1]) for line, parts in folders.items()}
        distinct = set(names.values())
        if len(distinct) == 1 or all(map(is_split, distinct)):
            continue
        pairs = {(names[line], row.label) for line, row in numbered.items()}
        if level == depth - 1 and len(pairs) == len(distinct):
            break
        if len(pairs) == len(distinct) == len({label for _, label in pairs}):
            continue  # a folder for each class
        if "" in distinct:
            line = next(line for line, name in names.items() if not name)
            raise DatasetError(
                f"{source} gives no domains, and on line {line} {numbered[line].path} is in no "
                "domain's folder. Move it into one, or write a CSV of path,domain,label."
            )
        found.warnings.append(
            f"{source} gives no domains, so they are taken from the folders: "
            f"{some(sorted(distinct))}."
        )
        return {line: row._replace(domain=names[line]) for line, row in numbered.items()}
    return {line: row._replace(domain=domain) for line, row in numbered.items()}


def _with_class_names(
    numbered: dict[int, LabelledPath], found: FoundImages
) -> dict[int, LabelledPath]:
    """Numbers give way to the folders' names where each stands for just one."""
    pairs = {(row.label, Path(row.path).parent.name) for row in numbered.values()}
    names = dict(pairs)
    if len(pairs) == len(names) == len(set(names.values()) - {""}):
        return {line: row._replace(label=names[row.label]) for line, row in numbered.items()}
    found.numbered_classes = True
    return numbered


def _once_each(source: Path, numbered: Mapping[int, LabelledPath]) -> list[LabelledPath]:
    """Drop repeated rows, which would put one image in both training and validation."""
    seen: dict[str, tuple[int, LabelledPath]] = {}
    for line, row in numbered.items():
        first_line, first = seen.setdefault(row.path, (line, row))
        if first != row:
            raise DatasetError(
                f"{source} lists {row.path} as {first.domain}/{first.label} on line {first_line} "
                f"and as {row.domain}/{row.label} on line {line}. Keep one."
            )
    return [row for _, row in seen.values()]
