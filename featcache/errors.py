"""Failures that a user can fix. Each message names the cause and the remedy."""

from collections.abc import Sequence
from pathlib import Path


class DcclError(Exception):
    """An expected failure; the command prints it without a traceback."""

    exit_code = 1


class SettingsError(DcclError):
    """A setting is misspelt, out of range or has no effect."""


class BadValueError(SettingsError):
    """A setting has a value that it never takes, whatever the others are."""


class DatasetError(DcclError):
    """A dataset is absent, malformed or unreadable."""


class CacheError(DcclError):
    """A cache is absent, unfinished, damaged, stale or made for something else."""


def damaged(folder: Path, problems: Sequence[str], build_command: str) -> CacheError:
    return CacheError(
        f"The cache {folder} is damaged:\n{first_few(problems)}\n"
        f"Building it again keeps the intact shards and repairs the rest:\n  {build_command}"
    )


def busy(folder: Path) -> CacheError:
    return CacheError(f"Another process is building or copying {folder}. Wait for it, or stop it.")


def first_few(lines: Sequence[str], limit: int = 10) -> str:
    """An indented list for a message."""
    rest = [f"and {len(lines) - limit:,} more"] if len(lines) > limit else []
    return "\n".join(f"  {line}" for line in [*lines[:limit], *rest])
