"""A run's folder. Reading one needs no torch."""

import json
import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featcache.durable import discard_partials, write_whole
from featcache.errors import DcclError
from featcache.locks import locked

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_RUN_FILES = ("settings.json", "result.json", "metrics.jsonl")
_SEARCH_PREFIX = "search-"

Record = dict[str, Any]


class RunError(DcclError):
    """A run cannot start or resume, or its folder cannot be read."""


class RunBusyError(RunError):
    """Another process is training in the folder."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def method(self) -> Path:
        """The folder with the copy of a user's method."""
        return self.path / "method"

    @property
    def sweep_file(self) -> Path:
        return self.path / "sweep.toml"

    @property
    def is_finished(self) -> bool:
        return (self.path / "result.json").is_file()

    @property
    def has_begun(self) -> bool:
        return any(os.path.lexists(self.path / name) for name in _RUN_FILES)

    @property
    def searches(self) -> frozenset[str]:
        markers = self.path.glob(f"{_SEARCH_PREFIX}*")
        return frozenset(marker.name.removeprefix(_SEARCH_PREFIX) for marker in markers)

    def enter_search(self, name: str) -> None:
        """An empty file for each search, so that two sweeps cannot undo each other's record."""
        if name not in self.searches:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / f"{_SEARCH_PREFIX}{name}").touch()

    @property
    def is_soup(self) -> bool:
        return (self.path / "soup.json").is_file()

    def soup_models(self, networks: int) -> list[Path]:
        others = [self.path / f"model-{number}.safetensors" for number in range(2, networks + 1)]
        return [self.model, *others]

    def read_soup(self) -> Record:
        return self._read("soup.json")

    def write_soup(self, soup: Record) -> None:
        write_record(self.path / "soup.json", soup)

    def read_settings(self) -> Record:
        settings = self._read("settings.json")
        self._warn_if_changed("settings.json", settings, settings.pop("checksums", None))
        return settings

    def read_result(self) -> Record:
        result = self._read("result.json")
        self._warn_if_changed("result.json", result, self._checksums())
        return result

    def read_metrics(self) -> list[Record]:
        lines = self._metrics()
        if self.is_finished:
            self._warn_if_changed("metrics.jsonl", lines, self._checksums())
        return lines

    def write_settings(self, settings: Record, others: Record | None = None) -> None:
        """With the checksums of the run's records: its own, and those of `others` by name."""
        records = {"settings.json": _versioned(settings)} | (others or {})
        checksums = {name: _checksum(record) for name, record in records.items()}
        write_record(self.path / "settings.json", settings | {"checksums": checksums})

    def write_result(self, result: Record) -> None:
        with suppress(RunError):  # a result is worth keeping without them
            others = {"result.json": _versioned(result), "metrics.jsonl": self._metrics()}
            self.write_settings(self.read_settings(), others)
        write_record(self.path / "result.json", result)

    def write_metrics(self, lines: list[Record]) -> None:
        text = "".join(json.dumps(line) + "\n" for line in lines)
        write_whole(self.path / "metrics.jsonl", text.encode())

    @contextmanager
    def locked(self) -> Iterator[None]:
        busy = f"Another process is training in {self.path}. Wait for it, or stop it first."
        with locked(self.path, RunBusyError(busy)):
            discard_partials(self.path)
            for leftover in self.path.glob(".tmp??????"):  # safetensors', under an older dccl
                leftover.unlink()
            yield

    def _read(self, name: str) -> Record:
        path = self.path / name
        if not path.exists():
            raise RunError(f"{path} is missing. Copy the run's whole folder again.")
        return read_record(path, "Remove it to train that run again.")

    def _metrics(self) -> list[Record]:
        path = self.path / "metrics.jsonl"
        try:
            return [{**json.loads(line)} for line in path.read_bytes().splitlines()]
        except FileNotFoundError:
            return []
        except (ValueError, TypeError) as error:
            raise RunError(f"{path} is damaged: {error}. Copy it again, or remove it.") from error

    def _checksums(self) -> object:
        with suppress(RunError):
            return self._read("settings.json").get("checksums")
        return None

    def _warn_if_changed(self, name: str, content: object, checksums: object) -> None:
        """No refusal, since its owner may have edited it. Older runs have no checksums."""
        recorded = checksums.get(name) if isinstance(checksums, dict) else None
        if recorded is not None and recorded != _checksum(content):
            log.warning(
                f"{self.path / name} does not match the checksum that its run recorded. Unless "
                "you edited it, it is damaged: copy it again, or remove the run and train it again."
            )


def write_record(path: Path, record: Record, *, sealed: bool = False) -> None:
    """A sealed record holds its checksum, and is refused if it changes."""
    record = _versioned(record)
    text = json.dumps(record | {"seal": _checksum(record)} if sealed else record, indent=2)
    write_whole(path, f"{text}\n".encode())


def read_record(path: Path, remedy: str = "Submit its job again, or remove it.") -> Record:
    try:
        record: Record = json.loads(path.read_bytes())
        refuse_newer(record["format_version"], path)
        if "seal" in record and record.pop("seal") != _checksum(record):
            raise ValueError("it does not match its checksum")
    except (PermissionError, IsADirectoryError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} is damaged, or cannot be read ({error}). {remedy}") from error
    return record


def refuse_newer(version: int, path: Path, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise RunError(
            f"{path} has format version {version}, newer than the {newest} that this dccl "
            "reads. Upgrade dccl."
        )


def _versioned(record: Record) -> Record:
    return {"format_version": FORMAT_VERSION, **record}


def _checksum(content: object) -> str:
    """Of the values as they read back, so that neither spacing nor the order of keys counts."""
    text = json.dumps(json.loads(json.dumps(content)), sort_keys=True)
    return f"{zlib.crc32(text.encode()):08x}"
