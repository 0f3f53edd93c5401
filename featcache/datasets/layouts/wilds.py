"""The WILDS datasets, each of which a `metadata.csv` describes."""

import csv
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from featcache.datasets.index import PARTS
from featcache.datasets.layouts.found import FoundImages, LabelledPath
from featcache.errors import DatasetError

METADATA = "metadata.csv"

Record = Mapping[str, str]

_HOSPITALS = {str(center): f"hospital_{center}" for center in range(5)}
_HELD_OUT = {"hospital_1": "val", "hospital_2": "test"}  # whatever the split column says


def read_camelyon17(source: Path) -> FoundImages | None:
    """Patches of tissue from five hospitals."""
    columns = {"patient", "node", "x_coord", "y_coord", "tumor", "center", "split"}
    found = _read_metadata(source, columns, _patch)
    return found and replace(found, benchmark="Camelyon17")


def read_iwildcam(source: Path) -> FoundImages | None:
    """A camera is a domain, and a class is an id, as species' names repeat."""
    found = _read_metadata(source, {"split", "location_remapped", "y", "filename"}, _photograph)
    return found and replace(found, benchmark="iWildCam", numbered_classes=True)


def _patch(record: Record) -> LabelledPath:
    # A spreadsheet that saves the file again drops the patient's leading zeros.
    slide = f"patient_{int(record['patient']):03}_node_{record['node']}"
    path = f"patches/{slide}/patch_{slide}_x_{record['x_coord']}_y_{record['y_coord']}.png"
    hospital = _one_of(record, "center", _HOSPITALS)
    part = _HELD_OUT.get(hospital) or _one_of(record, "split", {"0": "train", "1": "id_val"})
    return LabelledPath(
        path, hospital, _one_of(record, "tumor", {"0": "normal", "1": "tumor"}), part
    )


def _photograph(record: Record) -> LabelledPath:
    path = f"train/{record['filename']}"  # of every split
    camera, label = f"camera_{int(record['location_remapped']):03}", str(int(record["y"]))
    return LabelledPath(
        path, camera, label, _one_of(record, "split", {part: part for part in PARTS})
    )


def _read_metadata(
    source: Path, columns: set[str], to_row: Callable[[Record], LabelledPath]
) -> FoundImages | None:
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
            return FoundImages(metadata.parent, [to_row(record) for record in records])
        except (ValueError, LookupError, csv.Error) as error:
            raise DatasetError(
                f"{metadata}, line {records.line_num}, is damaged: {error}. "
                "Restore the file from the dataset's archive."
            ) from error


def _one_of(record: Record, column: str, meanings: Mapping[str, str]) -> str:
    if record[column] not in meanings:
        raise ValueError(f"{column} is {record[column]!r}, not one of {', '.join(meanings)}")
    return meanings[record[column]]
