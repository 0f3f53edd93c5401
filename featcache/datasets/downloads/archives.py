"""From a tar, zip or parquet file to plain files, none of which can land outside the folder."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from featcache import progress
from featcache.datasets.catalogue import Benchmark
from featcache.datasets.downloads.parquet import parquet_images
from featcache.errors import DatasetError

Members = Iterator[tuple[str, IO[bytes]]]

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)


def unpack(file: Path, folder: Path, benchmark: Benchmark) -> None:
    with file.open("rb") as stream:
        magic = stream.read(4)
    if magic == b"PAR1":
        members = parquet_images(file, benchmark)
    else:
        members = _zip_members(file) if magic == b"PK\x03\x04" else _tar_members(file)
    folder.mkdir(exist_ok=True)
    with progress.track("Unpacking", None, "files") as advance:
        try:
            for name, content in members:
                _write(folder / _safe(name), content, keep_both=magic == b"PAR1")
                advance(1)
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # the disk's fault, not the archive's
                raise
            detail = str(error).partition("\n")[0].rstrip(":")
            raise DatasetError(f"it is not a whole tar, zip or parquet file ({detail}).") from error


def _safe(name: str) -> str:
    path = PureWindowsPath(name)  # which knows both separators, and drives
    if path.anchor or ".." in path.parts or "\0" in name:
        raise DatasetError(f"it holds {name!r}, which would land outside the dataset's folder.")
    return "/".join(path.parts)


def _write(path: Path, content: IO[bytes], *, keep_both: bool) -> None:
    """In an archive a later member replaces its namesake; in a table every row is an image."""
    stem, copies = path.stem, 1
    while keep_both and path.exists():
        copies += 1
        path = path.with_stem(f"{stem}~{copies}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)


def _not_a_file(name: str) -> DatasetError:
    return DatasetError(f"it holds {name!r}, which is a link or a device, not a file.")


def _zip_members(file: Path) -> Members:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            _safe(member.filename)
            if stat.S_ISLNK(member.external_attr >> 16):
                raise _not_a_file(member.filename)
            if not member.is_dir():
                with archive.open(member) as content:
                    yield member.filename, content


def _tar_members(file: Path) -> Members:
    with tarfile.open(file) as archive:
        for member in archive:
            _safe(member.name)
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content
            elif not member.isdir():
                raise _not_a_file(member.name)
        # tarfile takes a damaged or absent header for the end, and stops short of gzip's checksum.
        ending = archive.fileobj.read(1 << 24)
        if not ending or any(ending):
            raise tarfile.ReadError("it has no proper end")
