"""One writer at a time. The system drops a lock with its process, so a kill leaves none."""

import fcntl
import logging
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from featcache.errors import DcclError

log = logging.getLogger(__name__)

LOCK = ".lock"


def locked(folder: Path, refusal: DcclError | None = None) -> AbstractContextManager[object]:
    """For a `with` block. If another process holds the folder, raise `refusal`, or else wait."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        return lock.acquire(timeout=1)  # `is_held` holds it for an instant
    except Timeout:
        if refusal:
            raise refusal from None
        log.info(f"Another process is writing {folder}. Waiting for it.")
        return lock.acquire(poll_interval=0.2)


def is_held(lock: Path) -> bool:
    """Whether a `FileLock` holds this file. Asking writes nothing."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
