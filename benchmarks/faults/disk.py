"""A disk that really fills: a tmpfs that only this process and its children see. Linux alone."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_NEW_USERS, _NEW_MOUNTS, _REMOUNT = 0x10000000, 0x20000, 32
_AMPLE = "size=1g,nr_inodes=100k"
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Disk:
    path: Path

    def mount(self) -> None:
        """Needs no privilege, but a process of one thread, and a kernel with user namespaces."""
        maps = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1"}
        maps["gid_map"] = f"0 {os.getgid()} 1"
        _checked(_libc.unshare(_NEW_USERS | _NEW_MOUNTS))
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
        self._mount(0, _AMPLE)

    @contextmanager
    def with_space_for(self, *, size: int = 0, files: int | None = None) -> Iterator[None]:
        """So many more bytes, or so many more files."""
        now = os.statvfs(self.path)
        if files is None:
            blocks = now.f_blocks - now.f_bfree + size // now.f_frsize
            self._mount(_REMOUNT, f"size={blocks * now.f_frsize}")
        else:
            self._mount(_REMOUNT, f"nr_inodes={now.f_files - now.f_ffree + files}")
        try:
            yield
        finally:
            self._mount(_REMOUNT, _AMPLE)

    def _mount(self, flags: int, options: str) -> None:
        _checked(_libc.mount(b"tmpfs", bytes(self.path), b"tmpfs", flags, options.encode()))


def _checked(code: int) -> None:
    if code:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
