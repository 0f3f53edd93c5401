"""The index and the views' parameters as plain numpy files, which hold no pickle."""

import io
import os
from pathlib import Path
from typing import Any, cast

import numpy as np

from featcache.cache.format.manifest import Manifest
from featcache.datasets.index import Decoding, Index
from featcache.views.parameters import Views


def encode_index(index: Index) -> bytes:
    columns: dict[str, Any] = {
        # One run of bytes: an array of strings would pad every path to the longest.
        "paths": np.frombuffer(os.fsencode("\0".join(index.paths)), np.uint8),
        "domain_ids": index.domain_ids,
        "labels": index.labels,
        "files": index.files,
    }
    for name in ("parts", "stamps", "thumbnails", "marks"):
        if getattr(index, name) is not None:
            columns[name] = getattr(index, name)
    if index.columns is not None:
        columns["column_names"] = np.array(list(index.columns), str)
        columns["column_hashes"] = np.array(list(index.columns.values()), np.uint64)
    buffer = io.BytesIO()
    np.savez(buffer, **columns)
    return buffer.getvalue()


def decode_index(content: bytes, manifest: Manifest) -> Index:
    with np.load(io.BytesIO(content), allow_pickle=False) as columns:
        table = None
        if "column_names" in columns:
            names = columns["column_names"].tolist()
            table = dict(zip(names, columns["column_hashes"], strict=True))
        return Index(
            name=manifest.origin.name,
            benchmark=manifest.origin.benchmark,
            source=Path(manifest.origin.source),
            root=Path(manifest.origin.root),
            decoding=cast(Decoding, manifest.identity.decoding),
            domains=tuple(manifest.domains),
            classes=tuple(manifest.classes),
            paths=os.fsdecode(columns["paths"].tobytes()).split("\0"),
            domain_ids=columns["domain_ids"],
            labels=columns["labels"],
            parts=columns.get("parts"),
            files=columns["files"],
            stamps=columns.get("stamps"),
            thumbnails=columns.get("thumbnails"),
            columns=table,
            marks=columns.get("marks"),
            skipped=tuple(manifest.skipped),
        )


def encode_views(views: Views) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, views)
    return buffer.getvalue()


def decode_views(content: bytes) -> Views:
    return cast(Views, np.load(io.BytesIO(content), allow_pickle=False))
