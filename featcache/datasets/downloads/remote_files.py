"""One remote file to one local file, going on from wherever an earlier attempt stopped."""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from http.client import responses
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

# It speaks to any host. `hf_hub_download` would start every file afresh on a second run.
from huggingface_hub.file_download import http_get

from featcache import progress
from featcache.datasets.catalogue import RemoteFile
from featcache.durable import replacing
from featcache.errors import DatasetError, out_of_disk_space

log = logging.getLogger(__name__)

MEGABYTE = 1_000_000


def fetch(remote: RemoteFile, folder: Path, headers: Mapping[str, str]) -> Path:
    """The whole file, checked. Named by its address, so that no other file's bytes are resumed."""
    whole = folder / hashlib.sha256(remote.address.encode()).hexdigest()[:16]
    if not whole.exists():
        started = whole.with_suffix(".partial")
        try:
            _transfer(remote, started, headers)
        except Exception as error:  # the hub's HTTP library, and so its errors, differ by version
            if out_of_disk_space(error):  # no fault of the source's
                raise
            kept = started.stat().st_size if started.exists() else 0
            hint = f" The same command resumes from {kept / MEGABYTE:,.0f} MB." if kept else ""
            raise DatasetError(f"Cannot fetch {remote.address}: {cause(error)}.{hint}") from error
        with replacing(whole) as finished:
            started.rename(finished)
    if fault := _fault(remote, whole):
        whole.unlink()
        raise DatasetError(f"Cannot use {remote.address}: {fault}.")
    return whole


def cause(error: Exception) -> str:
    if status := _status(error):
        return f"the server answered {status} {responses.get(status, '')}".strip()
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _transfer(remote: RemoteFile, path: Path, headers: Mapping[str, str]) -> None:
    log.info("Fetching %s", remote.address)
    path.touch()
    with path.open("r+b") as file:
        get = partial(
            http_get,
            remote.address,
            file,
            headers={**headers, "Accept-Encoding": "identity"},  # ranges count the file's own bytes
            tqdm_class=cast(Any, partial(_reporting, remote)),
        )
        done = file.seek(0, os.SEEK_END)
        try:
            get(resume_size=done)
        except Exception as error:
            if not done or _status(error) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            file.truncate(file.seek(0))  # what we hold is no beginning of the server's file
            get()


@contextmanager
def _reporting(
    remote: RemoteFile, *, total: int | None, initial: int, **_: object
) -> Iterator[SimpleNamespace]:
    """Stands in for a tqdm bar, of which the hub calls only `update`."""
    size = total or remote.size
    left = size - initial if size else None
    with progress.track("Resuming" if initial else "Downloading", left, "bytes") as advance:
        yield SimpleNamespace(update=advance)


def _fault(remote: RemoteFile, path: Path) -> str | None:
    with path.open("rb") as file:
        if file.read(1024).lstrip().startswith(b"<"):
            return "it gave a web page, such as a sign-in or a quota notice, in place of the file"
        if remote.checksum:
            algorithm, expected = remote.checksum.split(":", 1)
            file.seek(0)
            if (found := hashlib.file_digest(file, algorithm).hexdigest()) != expected:
                return f"its {algorithm} checksum is {found}, not {expected}"
    return None
