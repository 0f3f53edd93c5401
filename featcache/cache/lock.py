"""One writer at a time. The system drops a lock with its process, so a kill leaves none."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from featcache.cache.format.layout import LOCK
from featcache.errors import CacheError

log = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise CacheError(
                f"Another process is building or copying {folder}. Wait for it, or stop it first."
            ) from None
        log.info("Another process is building this cache. Waiting for it.")
        held = lock.acquire(poll_interval=0.2)
    with held:
        yield
