"""Signs of life. The system drops a lock with its process, so a held lock cannot be out of date."""

import fcntl
from pathlib import Path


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
