"""Camelyon17 from WILDS: patches of tissue from five hospitals."""

from dataclasses import replace
from pathlib import Path

from featcache.datasets.layouts.found import Found, Row
from featcache.datasets.layouts.wilds import Record, one_of, read_metadata

_COLUMNS = {"patient", "node", "x_coord", "y_coord", "tumor", "center", "split"}
_HOSPITALS = {str(center): f"hospital_{center}" for center in range(5)}
_HELD_OUT = {"hospital_1": "val", "hospital_2": "test"}  # whatever the split column says
_SPLITS = {"0": "train", "1": "id_val"}
_CLASSES = {"0": "normal", "1": "tumor"}


def read(source: Path) -> Found | None:
    found = read_metadata(source, _COLUMNS, _row)
    return found and replace(found, benchmark="Camelyon17")


def _row(record: Record) -> Row:
    # A spreadsheet that saves the file again drops the patient's leading zeros.
    slide = f"patient_{int(record['patient']):03}_node_{record['node']}"
    path = f"patches/{slide}/patch_{slide}_x_{record['x_coord']}_y_{record['y_coord']}.png"
    hospital = one_of(record, "center", _HOSPITALS)
    part = _HELD_OUT.get(hospital) or one_of(record, "split", _SPLITS)
    return Row(path, hospital, one_of(record, "tumor", _CLASSES), part)
