"""From a tar, zip or parquet file to plain files, none of which can land outside the folder."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from featcache import progress
from featcache.datasets.catalogue import Benchmark
from featcache.datasets.downloads.parquet import parquet_images
from featcache.errors import DatasetError, SettingsError

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)


def unpack(file: Path, folder: Path, benchmark: Benchmark) -> None:
    with file.open("rb") as stream:
        magic = stream.read(4)
    folder.mkdir(exist_ok=True)
    with progress.track("Unpacking", None, "files") as advance:
        try:
            if magic == b"PAR1":
                _unpack_parquet(file, folder, benchmark, advance)
            elif magic == b"PK\x03\x04":
                _unpack_zip(file, folder, advance)
            else:
                _unpack_tar(file, folder, advance)
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # the disk's fault, not the archive's
                raise
            detail = str(error).partition("\n")[0].rstrip(":")
            raise DatasetError(f"it is not a whole tar, zip or parquet file ({detail}).") from error


def _unpack_parquet(
    file: Path, folder: Path, benchmark: Benchmark, advance: progress.Advance
) -> None:
    for name, content in parquet_images(file, benchmark):
        path = folder / name
        stem, copies = path.stem, 1
        while path.exists():  # every row is an image, whatever its name
            copies += 1
            path = path.with_stem(f"{stem}~{copies}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        advance(1)


def _unpack_zip(file: Path, folder: Path, advance: progress.Advance) -> None:
    """zipfile drops `..` and a leading `/` from each name, and makes no links."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            member.filename = member.filename.replace("\\", "/")  # as Windows' own tools write it
            archive.extract(member, folder)
            advance(int(not member.is_dir()))


def _unpack_tar(file: Path, folder: Path, advance: progress.Advance) -> None:
    if not hasattr(tarfile, "data_filter"):
        # No DatasetError, which would discard the download.
        raise SettingsError(f"Unpacking {file} safely takes Python 3.11.4 or later. Upgrade it.")
    with tarfile.open(file) as archive:
        try:
            archive.extractall(folder, _tar_members(archive, advance), filter="data")
        except tarfile.FilterError as error:
            raise DatasetError(f"it is not safe to unpack: {error}.") from error
        # tarfile takes a damaged or absent header for the end, and stops short of gzip's checksum.
        ending = archive.fileobj.read(1 << 24)
        if not ending or any(ending):
            raise tarfile.ReadError("it has no proper end")


def _tar_members(archive: tarfile.TarFile, advance: progress.Advance) -> Iterator[tarfile.TarInfo]:
    for member in archive:
        # The filter allows a link within the folder, which may lead outside once the files move.
        if member.issym() or member.islnk():
            raise DatasetError(f"it holds {member.name!r}, which is a link, not a file.")
        yield member
        advance(int(member.isfile()))
