"""What a layout hands back: labelled paths, in any order and as they are spelt on disk."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class LabelledPath(NamedTuple):
    path: str
    domain: str
    label: str
    part: str | None = None  # one of `PARTS`, where there is an official split


@dataclass
class FoundImages:
    root: Path
    rows: list[LabelledPath]
    warnings: list[str] = field(default_factory=list)
    benchmark: str | None = None  # set by a layout that only one benchmark has
    numbered_classes: bool = False  # the classes are ids, and sort as numbers
    left_out: dict[str, str] = field(default_factory=dict)  # as in `Listing`
    unresolved: dict[str, str] = field(default_factory=dict)
    columns: dict[str, dict[str, str]] | None = None  # a table's others, by name, then by path


# A layout answers None for a source that is not laid out its way.
Layout = Callable[[Path], FoundImages | None]
