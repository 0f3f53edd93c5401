"""The hub's tables of images, as the files of `<domain>/<class>/<image>`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import pyarrow
from pyarrow.parquet import ParquetFile

from featcache.datasets.catalogue import Benchmark
from featcache.datasets.folders import IMAGE_SUFFIXES, is_junk
from featcache.errors import DatasetError

_ROWS_AT_ONCE = 64


def parquet_images(file: Path, benchmark: Benchmark) -> Iterator[tuple[str, bytes]]:
    """Each image's path and its bytes as stored: nothing is encoded again."""
    try:
        with ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            domains = _names(table, "domain") or sorted(benchmark.counts)
            classes = _names(table, "label")
            for batch in table.iter_batches(_ROWS_AT_ONCE):
                for row in batch.to_pylist():
                    yield _path(row, domains, classes), bytes(row["image"]["bytes"] or b"")
    except pyarrow.ArrowException as error:
        raise DatasetError(f"it is not a whole parquet file ({error}).") from error
    except (LookupError, TypeError, ValueError) as error:
        raise DatasetError(
            f"it is not a table of image, domain and label with its classes' names ({error!r})."
        ) from error


def _names(table: ParquetFile, column: str) -> list[str]:
    """What a column's numbers stand for, as the `datasets` library records it."""
    recorded = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return list(recorded.get("info", {}).get("features", {}).get(column, {}).get("names", []))


def _path(row: dict[str, Any], domains: Sequence[str], classes: Sequence[str]) -> str:
    original = PureWindowsPath(row.get("image_path") or row["image"]["path"] or "image")
    domain = _named(row["domain"], domains)
    # DomainNet records where each image lay. Its folder's spelling decides the order of labels.
    was_in_class_folder = row.get("image_path") and original.parent.parent.name == domain
    label = original.parent.name if was_in_class_folder else _named(row["label"], classes)
    name = original.name.lstrip(".")
    if not name.lower().endswith(IMAGE_SUFFIXES):
        name += ".jpg"  # formats are told by content
    for folder in (domain, label):
        if not folder or is_junk(folder) or "/" in folder or "\\" in folder:
            raise DatasetError(f"it names a domain or a class {folder!r}, which no folder can be.")
    return f"{domain}/{label}/{name}"


def _named(value: int | str, names: Sequence[str]) -> str:
    if isinstance(value, int) and not 0 <= value < len(names):
        raise LookupError(f"number {value} has no name")
    return value if isinstance(value, str) else names[value]
