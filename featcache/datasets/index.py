"""What a dataset holds: its listing, and the index that adds what each file's bytes say."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# The bits are those that a dataset uses of its 16-bit images, and "min-is-white" is for one with
# TIFFs of over 8 bits that declare white as zero. Indexing finds both.
Decoding = Literal[
    "plain",
    "viewer",
    "viewer-8bit",
    "viewer-10bit",
    "viewer-12bit",
    "viewer-14bit",
    "viewer-min-is-white",
    "viewer-8bit-min-is-white",
    "viewer-10bit-min-is-white",
    "viewer-12bit-min-is-white",
    "viewer-14bit-min-is-white",
]

# The parts of an official split, by their number in `Listing.parts`.
PARTS = ("train", "val", "test", "id_val", "id_test")

FILE_FACTS = np.dtype(
    [
        ("hash", "u1", (16,)),  # XXH3-128 of the file's bytes
        ("width", "<i4"),
        ("height", "<i4"),
        ("cut_short", "?"),
        ("size", "<i8"),
        ("modified_ns", "<i8"),
    ]
)
STAMP = np.dtype([("inode", "<u8"), ("changed_ns", "<i8")])


def says_unlabelled(name: str) -> bool:
    """Whether a class's name says that it is none."""
    return name.casefold() in ("unlabelled", "unlabeled")


@dataclass(frozen=True, eq=False)
class Listing:
    """A dataset's images, one a row, sorted by domain, then class, then path."""

    name: str
    benchmark: str | None  # the catalogue's name for it, if it is a known one
    source: Path  # the folder or CSV file that lists it again
    root: Path  # `paths` are relative to this folder
    decoding: Decoding
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    paths: list[str]
    domain_ids: NDArray[np.int32]
    labels: NDArray[np.int32]
    parts: NDArray[np.int8] | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)  # why, for files that have no row
    unresolved: Mapping[str, str] = field(default_factory=dict)  # why, for paths of no one file
    # A table's other columns, as a hash of each cell, and the parts that its split column gives.
    # No embedding depends on them, so they are not in the fingerprint.
    columns: Mapping[str, NDArray[np.uint64]] | None = None
    marks: NDArray[np.int8] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def domain_counts(self) -> dict[str, int]:
        counts = np.bincount(self.domain_ids, minlength=len(self.domains))
        return dict(zip(self.domains, counts.tolist(), strict=True))

    def part_counts(self) -> dict[str, int]:
        """The number of images in each part of the official split, if there is one."""
        counts = [] if self.parts is None else np.bincount(self.parts).tolist()
        return {part: count for part, count in zip(PARTS, counts, strict=False) if count}

    def without(self, rows: Iterable[int]) -> "Listing":
        """The listing less these rows. Domains and classes keep their numbers."""
        keep = np.ones(len(self), bool)
        keep[list(rows)] = False
        arrays = {name: getattr(self, name) for name in ("domain_ids", "labels", "parts", "marks")}
        kept = {name: array[keep] for name, array in arrays.items() if array is not None}
        columns = self.columns and {name: cells[keep] for name, cells in self.columns.items()}
        return replace(self, paths=list(compress(self.paths, keep)), columns=columns, **kept)

    def class_counts(self) -> NDArray[np.int64]:
        """The number of images of each class (a column) in each domain (a row)."""
        counts = np.zeros((len(self.domains), len(self.classes)), np.int64)
        np.add.at(counts, (self.domain_ids, self.labels), 1)
        return counts

    def gaps(self) -> dict[str, list[str]]:
        """The classes that a domain has no image of, for each domain that lacks any."""
        is_class = np.array([not says_unlabelled(name) for name in self.classes], bool)
        is_gap = (self.class_counts() == 0) & is_class
        return {
            domain: list(compress(self.classes, gaps))
            for domain, gaps in zip(self.domains, is_gap, strict=True)
            if gaps.any()
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class Index(Listing):
    """The readable images of a listing, with a row of `FILE_FACTS` for each."""

    files: NDArray[np.void]
    skipped: tuple[str, ...] = ()
    stamps: NDArray[np.void] | None = None  # a `STAMP` for each; earlier versions kept none
    thumbnails: NDArray[np.uint8] | None = None  # not of a benchmark, nor from earlier versions

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, which moving or touching the files does not change."""
        digest = hashlib.sha256(json.dumps([self.domains, self.classes]).encode())
        digest.update(os.fsencode("\0".join(self.paths)))
        for column in (self.domain_ids, self.labels, self.parts, self.files["hash"]):
            if column is not None:
                digest.update(column.tobytes())
        return digest.hexdigest()
