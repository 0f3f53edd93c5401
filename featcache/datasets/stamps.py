"""Which files of an index must be hashed again, by what `stat` says of them.

`mv` keeps a file's size and time, so two files can swap unnoticed by those. Their stamps, the inode
and the time of its last change, do tell. But a copy of the dataset changes every stamp, and an
older index has none, so a run hashes only the likeliest of the files that differ in no more.
"""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.index import STAMP, Index

_STATUS = np.dtype([("size", "<i8"), ("modified_ns", "<i8"), *STAMP.descr])
_MOST_FILES = 1000
_MOST_BYTES = 100 * 10**6


def read_stamps(root: Path, paths: list[str]) -> NDArray[np.void]:
    return _statuses(root, paths)[["inode", "changed_ns"]].astype(STAMP)


def suspects(index: Index, root: Path) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The rows whose files have another size or time, and the likeliest with only another stamp."""
    now, before = _statuses(root, index.paths), index.stamps
    if before is None:
        before = np.zeros(len(now), STAMP)
    is_touched = now["size"] != index.files["size"]
    is_touched |= now["modified_ns"] != index.files["modified_ns"]

    is_other_inode = now["inode"] != before["inode"]
    is_restamped = is_other_inode | (now["changed_ns"] != before["changed_ns"])
    rows = np.flatnonzero(is_restamped & ~is_touched)
    # Another inode comes first, and then the latest change.
    rows = rows[np.lexsort((now["changed_ns"][rows], is_other_inode[rows]))[::-1][:_MOST_FILES]]
    bytes_ahead = np.cumsum(now["size"][rows]) - now["size"][rows]
    is_likely = np.zeros(len(now), bool)
    is_likely[rows[bytes_ahead < _MOST_BYTES]] = True
    return is_touched, is_likely


def _statuses(root: Path, paths: list[str]) -> NDArray[np.void]:
    prefix = os.path.join(root, "")  # noqa: PTH118

    def status_of(path: str) -> tuple[int, int, int, int]:
        try:
            # Making a `Path` takes longer than the system call.
            status = os.stat(prefix + path)  # noqa: PTH116
        except OSError:
            return -1, 0, 0, 0
        return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns

    return np.fromiter(map(status_of, paths), _STATUS, len(paths))
