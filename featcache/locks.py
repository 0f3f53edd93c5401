"""One writer at a time, and a kill leaves no lock for good.

The system drops a `flock` with its process. Where the file system has none, the lock's file is a
lease: it names its holder, who renews it, and it passes on once nobody does. filelock's own
fallback does not serve: it starts only on ENOSYS, where NFS gives ENOLCK, and it is never renewed,
so a holder that dies on another machine cannot be told from one that lives.
"""

import errno
import fcntl
import logging
import os
import socket
import tempfile
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO

import filelock

from featcache.durable import LOCK_NAME, is_alive
from featcache.errors import DcclError

log = logging.getLogger(__name__)

LOCK = LOCK_NAME
LEASE_SECONDS = 30.0

_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

Held = AbstractContextManager[object]


def locked(folder: Path, refusal: DcclError | None = None) -> Held:
    """For a `with` block. If another process holds the folder, raise `refusal`, or else wait."""
    return holding(folder / LOCK, refusal)


def holding(file: Path, refusal: DcclError | None = None) -> Held:
    """As `locked`, for a lock of any name."""
    file.parent.mkdir(parents=True, exist_ok=True)
    has_flock = _has_flock(file)
    lock = filelock.FileLock(file) if has_flock else _lease(file)
    with suppress(filelock.Timeout):
        return lock.acquire(timeout=1)  # `is_held` holds it for an instant
    remedy = "" if has_flock else f" If there is no such process, remove {file}."
    if refusal is None:
        log.info(f"Another process is writing {file.parent}. Waiting for it.{remedy}")
        return lock.acquire(poll_interval=0.2)
    if not has_flock:
        log.info(f"Watching the lock {file}, for {LEASE_SECONDS:g} s at most, for a sign of life.")
        renewed = _renewed_at(file)
        with suppress(filelock.Timeout):
            return lock.acquire(
                timeout=LEASE_SECONDS + 2, cancel_check=lambda: _renewed_at(file) > renewed
            )
    raise type(refusal)(f"{refusal}{remedy}")


def is_held(lock: Path) -> bool:
    """Whether a living process holds this lock. Asking writes nothing."""
    try:
        with lock.open("rb") as file:
            is_flocked = _is_flocked(file)
    except FileNotFoundError:
        return False
    return _is_leased(lock) if is_flocked is None else is_flocked


def _has_flock(lock: Path) -> bool:
    try:
        with lock.open("rb") as file:  # which needs no disk space
            return _is_flocked(file) is not None
    except FileNotFoundError:
        pass
    # Where no file can be made, the lock's own failure names the path.
    with suppress(OSError), tempfile.TemporaryFile(dir=lock.parent) as file:
        return _is_flocked(file) is not None
    return True


def _is_flocked(file: IO[bytes]) -> bool | None:
    """None where there is no `flock`."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno in _NO_FLOCK:
            return None
        raise
    return False


def _lease(file: Path) -> filelock.SoftFileLease:
    return filelock.SoftFileLease(
        file,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / 10,
        on_compromise=lambda _: log.warning(
            f"This process has lost the lock {file}. If another is at the same work, stop one."
        ),
    )


def _is_leased(lock: Path) -> bool:
    owner = _lease(lock).owner
    if owner is None or (owner.hostname == socket.gethostname() and not is_alive(owner.pid)):
        return False
    return time.time() - _renewed_at(lock) < LEASE_SECONDS


def _renewed_at(lock: Path) -> float:
    with suppress(FileNotFoundError), lock.open("rb") as file:  # opening makes NFS look again
        return os.fstat(file.fileno()).st_mtime
    return 0
