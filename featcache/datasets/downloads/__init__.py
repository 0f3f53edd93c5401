"""Fetching a benchmark: resumable, checked, unpacked safely, and in place only once whole."""

import logging
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from featcache.datasets.catalogue import Benchmark, HubDataset, RemoteFile
from featcache.datasets.downloads import hub
from featcache.datasets.downloads.archives import unpack
from featcache.datasets.downloads.remote_files import fetch
from featcache.datasets.folders import subfolders
from featcache.datasets.index import Listing
from featcache.datasets.sources import absolute, find_dataset, list_dataset
from featcache.durable import is_vacant, placed_whole
from featcache.errors import DatasetError, explained
from featcache.locks import holding

log = logging.getLogger(__name__)

WORKSHOP = ".downloads"


class Download(NamedTuple):
    listing: Listing
    fetched: bool  # false when it was there already


def download(benchmark: Benchmark, data_dir: Path, urls: Sequence[str] = ()) -> Download:
    """Put the benchmark under `data_dir`, from its usual source or else from `urls`."""
    data_dir = absolute(data_dir)
    if _is_present(benchmark, data_dir):
        return Download(list_dataset(benchmark.name, data_dir), fetched=False)
    workshop = data_dir / WORKSHOP / benchmark.name
    busy = DatasetError(
        f"Another process is downloading {benchmark.name} to {data_dir}. Wait for it."
    )
    try:
        with holding(workshop.with_suffix(".lock"), busy):
            workshop.mkdir(exist_ok=True)
            try:
                _install(benchmark, urls, workshop, data_dir / benchmark.folders[0])
            except DatasetError as error:
                raise DatasetError(f"{error}\n{_by_hand(benchmark, data_dir)}") from error
    except OSError as error:
        raise DatasetError(
            f"Cannot write {explained(error, workshop)} Or give another --data-dir."
        ) from error
    return Download(list_dataset(benchmark.name, data_dir), fetched=True)


def _is_present(benchmark: Benchmark, data_dir: Path) -> bool:
    place = find_dataset(benchmark.name, data_dir)
    return place is not None and place.parent == data_dir and bool(subfolders(place))


def _install(benchmark: Benchmark, urls: Sequence[str], workshop: Path, target: Path) -> None:
    if not is_vacant(target):
        raise DatasetError(f"{target} holds other files. Move them away first.")
    log.info("%s's licence: %s.", benchmark.name, benchmark.licence)
    headers = {}
    if urls:
        remotes = [_mirror(url) for url in urls]
    elif isinstance(benchmark.source, HubDataset):
        remotes, headers = hub.remote_files(benchmark.source), hub.headers()
    else:
        remotes = list(benchmark.source.files)
    files = [fetch(remote, workshop, headers) for remote in remotes]

    unpacked = workshop / "unpacked"
    shutil.rmtree(unpacked, ignore_errors=True)  # what a killed run left
    try:
        for remote, file in zip(remotes, files, strict=True):
            try:
                unpack(file, unpacked, benchmark)
            except DatasetError as error:
                file.unlink()
                raise DatasetError(f"Cannot use {remote.address}: {error}") from error
        folder = _without_wrapping(unpacked)
        if list_dataset(str(folder), workshop, quiet=True).benchmark != benchmark.name:
            raise DatasetError(f"What {remotes[0].address} holds is not {benchmark.name}.")
        with placed_whole(target) as partial:
            for entry in list(folder.iterdir()):
                shutil.move(entry, partial)
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
    shutil.rmtree(workshop)


def _mirror(url: str) -> RemoteFile:
    """An address may end in a checksum, as pip's do: `#sha256=...`."""
    address, _, fragment = url.partition("#")
    algorithm, _, digest = fragment.lower().partition("=")
    if fragment and not (algorithm in ("md5", "sha1", "sha256", "sha512") and digest):
        raise DatasetError(f"{url} must end in a checksum such as #sha256=HEX, or have no '#'.")
    return RemoteFile(address, f"{algorithm}:{digest}" if fragment else None)


def _without_wrapping(folder: Path) -> Path:
    """Archives tend to hold one folder with everything inside."""
    while len(inside := subfolders(folder)) == 1 and not any(
        file.suffix in (".csv", ".json") for file in folder.iterdir()
    ):
        folder = inside[0]
    return folder


def _by_hand(benchmark: Benchmark, data_dir: Path) -> str:
    command = shlex.join(["dccl", "data", "download", benchmark.name, "--data-dir", str(data_dir)])
    return (
        f"To place {benchmark.name} by hand, put a copy in {data_dir / benchmark.folders[0]}, as "
        f"{benchmark.layouts[0]}. Or try another address:\n  {command} --url ADDRESS"
    )
