"""Files and folders that are whole or absent, whenever the process dies.

Each is made under a hidden name that tells who is writing it, and then renamed. The next write of
the same path removes what a dead writer left. An `OSError` names the real path, not the hidden one.
"""

import errno
import os
import re
import secrets
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
LOCK_NAME = ".lock"

_PARTIAL = re.compile(
    r"\.(?P<name>.+)\.(?P<machine>[0-9a-f]{8})(?P<pid>[0-9a-f]{8})[0-9a-f]{16}\.partial", re.DOTALL
)
_NAME_BYTES = 200  # so that the hidden name is within the usual limit of 255
_ABANDONED_SECONDS = 3600  # another machine's processes cannot be asked whether they live
_STREAM_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")


@contextmanager
def replacing(path: Path, *, tidy: bool = True) -> Iterator[Path]:
    """Yield a hidden name to write a file at; on success, sync that file and rename it to `path`.

    As with `open`, a link is followed, a file keeps its permissions, and a pipe is written into.
    Tidying after dead writers lists the folder. A caller that fills one with thousands of files
    turns it off, and calls `discard_partials` once.
    """
    if _is_stream(path):
        with tempfile.TemporaryDirectory() as scratch:
            made = Path(scratch, path.name)
            yield made
            with _naming(path, made), made.open("rb") as source, path.open("ab") as stream:
                shutil.copyfileobj(source, stream)
        return
    follows_link = os.path.lexists(path) and not _is_in_a_locked_folder(path)
    target = Path(os.path.realpath(path)) if follows_link else path
    with _hidden(path, target.parent, target.name, tidy=tidy) as partial:
        yield partial
        _sync(partial)
        if follows_link:
            _keep_permissions(target, partial)
        partial.replace(target)


def write_whole(path: Path, content: bytes, *, tidy: bool = True) -> None:
    with replacing(path, tidy=tidy) as partial:
        partial.write_bytes(content)


@contextmanager
def placed_whole(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill; on success, it becomes `folder`, which must be vacant."""
    target = Path(os.path.realpath(folder))
    must_stay = target.is_dir() and (
        target == Path.cwd() or target.is_mount() or not os.access(target.parent, os.W_OK)
    )
    with _hidden(folder, target if must_stay else target.parent, target.name) as partial:
        partial.mkdir()
        yield partial
        for path in partial.rglob("*"):
            if path.is_file():
                _sync(path)
        if must_stay:
            _move_contents(partial, target)
        else:
            _keep_permissions(target, partial)
            partial.replace(target)


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, for a library that makes temporary files of its own."""
    with _hidden(path, path.parent, path.name) as scratch:
        scratch.mkdir()
        yield scratch


def is_vacant(folder: Path) -> bool:
    """Whether it is absent, or holds nothing but unfinished writes."""
    if not folder.is_dir():
        return not folder.exists()
    return all(_PARTIAL.fullmatch(path.name) for path in folder.iterdir())


def discard_partials(folder: Path) -> None:
    """Remove what killed writers left. The caller must hold the folder's lock."""
    for partial in list(folder.rglob(f".*{PARTIAL_SUFFIX}")):
        _remove(partial)


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:  # another user's
        pass
    return True


@contextmanager
def _hidden(shown: Path, folder: Path, name: str, *, tidy: bool = True) -> Iterator[Path]:
    """An unused name in `folder`. Whatever bears it at the end is removed.

    The cache format fixes the form of this name, so `tempfile` cannot choose it.
    """
    name = os.fsencode(name)[:_NAME_BYTES].decode(errors="ignore")
    writer = f"{_machine()}{os.getpid():08x}{secrets.token_hex(8)}"
    partial = folder / f".{name}.{writer}{PARTIAL_SUFFIX}"
    with _naming(shown, partial):
        folder.mkdir(parents=True, exist_ok=True)
        if tidy:
            _discard_abandoned(folder, name)
        try:
            yield partial
        finally:
            _remove(partial)


@contextmanager
def _naming(shown: Path, partial: Path) -> Iterator[None]:
    """A failed `write` names no file, and other calls name the hidden one."""
    try:
        yield
    except OSError as error:
        named = Path(error.filename) if isinstance(error.filename, str | Path) else partial
        if error.errno is None or not named.is_relative_to(partial):
            raise
        real = shown / named.relative_to(partial)
        raise OSError(error.errno, error.strerror, str(real)) from error


def _discard_abandoned(folder: Path, name: str) -> None:
    with suppress(OSError):  # tidying is no reason to fail, and others may be at it too
        for entry in os.listdir(folder):  # noqa: PTH208, as a table has thousands of shards
            match = _PARTIAL.fullmatch(entry)
            if not match or match["name"] != name:
                continue
            if match["machine"] == _machine():
                is_in_use = is_alive(int(match["pid"], 16))
            else:
                is_in_use = _is_changing(folder / entry)
            if not is_in_use:
                _remove(folder / entry)


def _is_changing(path: Path) -> bool:
    changed = max(entry.lstat().st_ctime for entry in [path, *path.rglob("*")])
    return time.time() - changed < _ABANDONED_SECONDS


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _is_stream(path: Path) -> bool:
    """/dev/stdout is one even where the shell has sent it to a file."""
    if path.is_file():
        return str(path.parent) in _STREAM_FOLDERS
    return path.exists() and not path.is_dir()


def _is_in_a_locked_folder(path: Path) -> bool:
    """A cache's or a run's. There a link is replaced, as what it leads to may be another's too."""
    return any((folder / LOCK_NAME).exists() for folder in path.parents[:3])


def _move_contents(partial: Path, target: Path) -> None:
    """For a folder that cannot be replaced. Readers look for a record first, so those come last."""
    if not is_vacant(target):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
    for path in sorted(partial.iterdir(), key=lambda path: path.suffix == ".json"):
        path.rename(target / path.name)


def _keep_permissions(target: Path, partial: Path) -> None:
    with suppress(OSError):  # the target may be absent, and some file systems have none
        shutil.copymode(target, partial)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
