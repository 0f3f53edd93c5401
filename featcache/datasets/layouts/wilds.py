"""The `metadata.csv` that describes each WILDS dataset."""

import csv
from collections.abc import Callable, Mapping
from pathlib import Path

from featcache.datasets.layouts.found import Found, Row
from featcache.errors import DatasetError

METADATA = "metadata.csv"

Record = Mapping[str, str]


def read_metadata(source: Path, columns: set[str], to_row: Callable[[Record], Row]) -> Found | None:
    """A row for each record, or None when the source has no metadata with these columns."""
    metadata = source if source.name == METADATA else source / METADATA
    if not metadata.is_file():
        return None
    with metadata.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if not columns <= set(file.readline().strip().replace('"', "").split(",")):
            return None
        file.seek(0)
        records = csv.DictReader(file, restval="")
        try:
            return Found(metadata.parent, [to_row(record) for record in records])
        except (ValueError, LookupError, csv.Error) as error:
            raise DatasetError(
                f"{metadata}, line {records.line_num}, is damaged: {error}. "
                "Restore the file from the dataset's archive."
            ) from error


def one_of(record: Record, column: str, meanings: Mapping[str, str]) -> str:
    if record[column] not in meanings:
        raise ValueError(f"{column} is {record[column]!r}, not one of {', '.join(meanings)}")
    return meanings[record[column]]
