"""The whole dataset as a table that `--dataset` takes, ready for labels to be changed."""

import csv
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.index import PARTS, Index
from featcache.datasets.layouts import spreadsheet
from featcache.datasets.layouts.table_columns import SPLIT_COLUMN
from featcache.datasets.own_split import UNMARKED, marks_of
from featcache.errors import DatasetError
from featcache.text import inert
from trainer.models.predict import escaped_path

# What the column of origins says of a changed label.
MODEL_LABELLED = "model-labelled"
ACCEPTED = "model-labelled and accepted"
CORRECTED = "corrected"

_ORIGIN, _SUGGESTED = "label_origin", "suggested"


@dataclass(frozen=True)
class Corrections:
    """A line is its start, then the label, the label's origin, and a suggestion not taken."""

    header: str
    starts: list[str]
    lines: list[str]  # with no label changed

    @classmethod
    def of(cls, index: Index, suggestions: Mapping[int, str]) -> Self:
        """Paths are absolute, so the table serves wherever it is saved."""
        others = _other_columns(index)
        origins = others.pop(_ORIGIN, [""] * len(index))  # of an earlier audit
        others.pop(_SUGGESTED, None)
        paths = [escaped_path(str(index.root / path)) for path in index.paths]
        domains = [index.domains[number] for number in index.domain_ids.tolist()]
        starts = [as_cells(row) for row in zip(paths, domains, *others.values(), strict=True)]
        ends = (
            as_cells([index.classes[label], origins[row], suggestions.get(row, "")])
            for row, label in enumerate(index.labels.tolist())
        )
        header = as_cells(["path", "domain", *others, "label", _ORIGIN, _SUGGESTED])
        lines = [f"{start},{end}" for start, end in zip(starts, ends, strict=True)]
        # The mark makes Excel read UTF-8, but would spoil the first column's name for others.
        is_ascii = all(text.isascii() for text in (header, *lines))
        return cls(header if is_ascii else f"\ufeff{header}", starts, lines)

    def with_labels(self, labels: Mapping[int, str], origin: str) -> bytes:
        lines = list(self.lines)
        for row, label in labels.items():
            lines[row] = f"{self.starts[row]},{as_cells([label, origin, ''])}"
        return "".join(f"{line}\n" for line in (self.header, *lines)).encode()


def as_cells(texts: Iterable[str]) -> str:
    file = io.StringIO()
    csv.writer(file, lineterminator="").writerow(map(inert, texts))
    return file.getvalue()


def parts_of(index: Index) -> NDArray[np.int8]:
    """An official split's, or the user's own."""
    return marks_of(index) if index.parts is None else index.parts


def _other_columns(index: Index) -> dict[str, list[str]]:
    """Those of the dataset's table, and a split that only its folders tell."""
    columns = {}
    if index.columns:  # which holds only hashes
        found = spreadsheet.read(index.source) if index.source.is_file() else None
        if found is None:
            raise DatasetError(
                f"Corrections keep the columns of {index.source}, which is gone. Name it with "
                "--dataset."
            )
        for name, cells in (found.columns or {}).items():
            columns[name] = [cells.get(path, "") for path in index.paths]
    parts = parts_of(index)
    if index.marks is None and (parts != UNMARKED).any():
        columns[SPLIT_COLUMN] = ["" if part == UNMARKED else PARTS[part] for part in parts.tolist()]
    return columns
