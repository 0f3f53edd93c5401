"""A grouped split in its run's folder. To draw it again would take the table and the start too."""

import io
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from featcache.datasets.index import Index
from featcache.durable import write_whole
from featcache.errors import DatasetError
from trainer.data.splits import GROUPED, Split, recorded_split

SPLIT_FILE = "split.npz"

_ROWS = ("test", "groups", "source_test", "left_out", "must_train")


def write_split(folder: Path, index: Index, split: Split) -> None:
    """Each part as places in `hashes`, which are those of the files' bytes."""
    lists = {
        "train": split.train,
        "labelled": split.labelled,
        "validation": split.validation,
        "whole_tests": list(split.whole_tests.values()),
        "in_splits": [larger for larger, _ in split.held_out.values()],
        "out_splits": [smaller for _, smaller in split.held_out.values()],
    }
    about = {
        "sources": split.sources,
        "held_out": list(split.held_out),
        "has_own_validation": split.has_own_validation,
        "sizes": {name: [len(rows) for rows in parts] for name, parts in lists.items()},
    }
    arrays: dict[str, Any] = {name: getattr(split, name) for name in _ROWS}
    arrays |= {name: np.concatenate([np.arange(0), *parts]) for name, parts in lists.items()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, about=json.dumps(about), hashes=index.files["hash"], **arrays)
    write_whole(folder / SPLIT_FILE, buffer.getvalue())


@contextmanager
def _stored(folder: Path) -> Iterator[Any]:
    path = folder / SPLIT_FILE
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as arrays:
            yield arrays
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise DatasetError(
            f"{path} is missing or damaged ({error}), and says which images the run trained on. "
            "Copy the run's whole folder again."
        ) from error


def read_split(folder: Path, index: Index) -> Split:
    """`index` must be of the images that the run was made from."""
    with _stored(folder) as arrays:
        if not np.array_equal(arrays["hashes"], index.files["hash"]):
            raise ValueError("it is of other images")
        about = json.loads(str(arrays["about"]))
        rows = {name: arrays[name] for name in _ROWS}
        lists = {
            name: np.split(arrays[name], np.cumsum(sizes, dtype=int))[:-1]
            for name, sizes in about["sizes"].items()
        }
    halves = zip(lists["in_splits"], lists["out_splits"], strict=True)
    return Split(
        train=lists["train"],
        validation=lists["validation"],
        sources=tuple(about["sources"]),
        held_out=dict(zip(about["held_out"], halves, strict=True)),
        labelled=lists["labelled"],
        whole_tests=dict(zip(about["held_out"], lists["whole_tests"], strict=True)),
        has_own_validation=about["has_own_validation"],
        **rows,
    )


def stored_hashes(folder: Path) -> frozenset[bytes]:
    """Of all the images that the run was made from."""
    with _stored(folder) as arrays:
        return frozenset(map(bytes, arrays["hashes"]))


def split_of_run(folder: Path, index: Index, record: Mapping[str, Any]) -> Split:
    """The split that a run or a soup was made with, whichever its kind."""
    if GROUPED in (record.get("split"), record["recipe"].get("split")):
        return read_split(folder, index)
    return recorded_split(index, record)
