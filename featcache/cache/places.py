"""The two ends of a copy: a folder on this machine, or a URL that fsspec can reach."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import fsspec
from fsspec.implementations.local import LocalFileSystem

from featcache.durable import discard_partials, write_whole
from featcache.errors import CacheError, busy
from featcache.locks import locked


class Place(Protocol):
    def names(self) -> list[str]:
        """What lies directly in it."""

    def read(self, name: str) -> bytes | None:
        """None for a file that is not there."""

    def write(self, name: str, content: bytes) -> None: ...

    def writing(self) -> AbstractContextManager[None]:
        """Keeps other writers out, where the place can."""


def place_at(address: str) -> Place:
    if "://" not in address:
        return Folder(Path(address).expanduser())
    with _explained(address):
        system, root = fsspec.url_to_fs(address, skip_instance_cache=True)
    if isinstance(system, LocalFileSystem):
        return Folder(Path(root))
    return Remote(address, system, root.rstrip("/"))


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> list[str]:
        return [path.name for path in self._path.iterdir()] if self._path.exists() else []

    def read(self, name: str) -> bytes | None:
        path = self._path / name
        return path.read_bytes() if path.is_file() else None

    def write(self, name: str, content: bytes) -> None:
        write_whole(self._path / name, content, tidy=False)  # `writing` has tidied

    @contextmanager
    def writing(self) -> Iterator[None]:
        with locked(self._path, busy(self._path)):
            discard_partials(self._path)
            yield


class Remote:
    def __init__(self, address: str, system: fsspec.AbstractFileSystem, root: str) -> None:
        self._address = address
        self._system = system
        self._root = root

    def names(self) -> list[str]:
        with _explained(self._address):
            # Making a folder in a bucket that was misspelt would make the bucket.
            if (bucket := self._root.partition("/")[0]) and not self._system.exists(bucket):
                raise FileNotFoundError(f"there is no {bucket}, or it is closed to you")
            if not self._system.exists(self._root):
                return []
            found = self._system.ls(self._root, detail=False)
        if self._root in found:
            return [self._root.rpartition("/")[2]]  # a file, which lists itself
        return [name for path in found if (name := path.removeprefix(self._root).strip("/"))]

    def read(self, name: str) -> bytes | None:
        with _explained(self._address):
            try:
                return bytes(self._system.cat_file(f"{self._root}/{name}"))
            except FileNotFoundError:
                return None

    def write(self, name: str, content: bytes) -> None:
        path = f"{self._root}/{name}"
        with _explained(self._address):
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._system.pipe_file(path, content)

    def writing(self) -> AbstractContextManager[None]:
        return nullcontext()


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each storage service's client raises its own kinds
        raise CacheError(f"Cannot use {address}: {error}") from error
