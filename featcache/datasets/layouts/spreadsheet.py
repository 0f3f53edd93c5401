"""A table of images: from its rows to the files that they mean, and their domains."""

import os
import posixpath
from collections.abc import Mapping
from pathlib import Path

from featcache.datasets.catalogue import bare
from featcache.datasets.folders import subfolders
from featcache.datasets.layouts.csv_rows import CsvContent, read_csv
from featcache.datasets.layouts.file_names import PathResolver
from featcache.datasets.layouts.found import FoundImages, LabelledPath
from featcache.datasets.layouts.table_columns import GROUP_COLUMNS, SPLIT_COLUMN, Columns
from featcache.datasets.own_split import TEST, is_split, parts_named
from featcache.errors import DatasetError
from featcache.text import counted, some

_TRIED = 100  # rows, in each folder that the paths might start from


def read(source: Path, unlabelled: str | None = None) -> FoundImages | None:
    if source.is_dir():
        return None
    table = read_csv(source, unlabelled)
    numbered = table.rows
    if not numbered:
        return FoundImages(source.parent, [])
    root = _root(source, [row.path for row in numbered.values()])
    numbered = {line: _relative(row, root) for line, row in numbered.items()}
    found = FoundImages(root, [])
    numbered = _with_files(source, numbered, found)
    numbered = _with_domains(source, numbered, table, found)
    if table.unclear:
        _take_as_one_site(source, numbered, table.unclear, found)
    if not table.has_header and all(row.label.isdecimal() for row in numbered.values()):
        numbered = _with_class_names(numbered, found)
    found.rows = _once_each(source, numbered)
    found.columns = _by_path(table, numbered)
    return found


def columns_of(source: Path, root: Path, paths: list[str]) -> Columns:
    """A table's other columns, for these paths from `root`. Spelt alike, they need no image."""
    table = read_csv(source)
    numbered = {line: _relative(row, root) for line, row in table.rows.items()}
    if {row.path for row in numbered.values()}.issuperset(paths):
        return _by_path(table, numbered)
    found = read(source)
    assert found is not None
    return found.columns or {}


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
    source: Path, numbered: dict[int, LabelledPath], table: CsvContent, found: FoundImages
) -> dict[int, LabelledPath]:
    """A domain is the first folder in which paths differ, but for a split, a group or a class."""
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
        if _are_groups(names, table):
            break  # a patient's own folders are visits, and no domains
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


def _are_groups(folders: dict[int, str], table: CsvContent) -> bool:
    """Whether each of these folders, by line, holds the rows of one group, patient or subject."""
    for name, cells in table.columns.items():
        if bare(name) in GROUP_COLUMNS:
            pairs = {(folders[line], cell) for line, cell in cells.items()}
            if len(pairs) == len(dict(pairs)) == len(set(folders.values())):
                return True
    return False


def _take_as_one_site(
    source: Path, numbered: dict[int, LabelledPath], unclear: list[str], found: FoundImages
) -> None:
    """One site has no domain to hold out, so nothing is lost if a column did name domains."""
    if len({row.domain for row in numbered.values()}) > 1:
        raise DatasetError(
            f"{source} has no column named domain or site, and it is unclear whether one of its "
            f"others holds the domains: {some(unclear)}. Rename that one to domain. If none does, "
            "add a domain column, or delete them."
        )
    found.warnings.append(
        f"{source} has no column named domain or site, so it is taken as one site. If one of its "
        f"others holds the domains ({some(unclear)}), rename that one to domain."
    )


def _by_path(table: CsvContent, numbered: Mapping[int, LabelledPath]) -> dict[str, dict[str, str]]:
    """Of repeated rows the first counts, but one that marks a test overrules the others."""
    columns = {}
    for name, cells in table.columns.items():
        lines = sorted(cells, reverse=True)
        if bare(name) == SPLIT_COLUMN:
            parts = parts_named(set(cells.values()))
            lines += [line for line in lines if parts.get(cells[line]) == TEST]
        columns[name] = {numbered[line].path: cells[line] for line in lines}
    return columns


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
