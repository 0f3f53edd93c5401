"""iWildCam from WILDS: a camera is a domain, and a class is an id, as species' names repeat."""

from dataclasses import replace
from pathlib import Path

from featcache.datasets.index import PARTS
from featcache.datasets.layouts.found import Found, Row
from featcache.datasets.layouts.wilds import Record, one_of, read_metadata

_COLUMNS = {"split", "location_remapped", "y", "filename"}
_SPLITS = {part: part for part in PARTS}


def read(source: Path) -> Found | None:
    found = read_metadata(source, _COLUMNS, _row)
    return found and replace(found, benchmark="iWildCam", numbered_classes=True)


def _row(record: Record) -> Row:
    return Row(
        path=f"train/{record['filename']}",  # of every split
        domain=f"camera_{int(record['location_remapped']):03}",
        label=str(int(record["y"])),
        part=one_of(record, "split", _SPLITS),
    )
