"""Failures that a user can fix. Each message names the cause and the remedy."""

import errno
import re
from collections.abc import Sequence
from pathlib import Path

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDIES = {
    errno.ENOSPC: "Free space on that disk, and run the same command again.",
    errno.EDQUOT: "Free space within your quota, and run the same command again.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or write to another disk.",
    errno.EROFS: "Name a place that can be written.",
    errno.ENOENT: "Check the path, and that its disk is mounted.",
    errno.EISDIR: "Name a file, not a folder.",
    errno.ENOTEMPTY: "Name a new or empty folder.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.ELOOP: "Repair or remove the link.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENOLCK: "Use a folder on a file system that has locks, such as a local disk.",
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Change its permissions, or name another place."),
    **dict.fromkeys(
        (errno.EEXIST, errno.ENOTDIR), "A file is in the way: move it, or name another place."
    ),
}
_ANY_REMEDY = "Check that path and its disk, and run the same command again."
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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


def explained(error: BaseException, path: str | Path | None = None) -> str:
    """An error's message. One of the file system's gets its path, or else `path`, and a remedy."""
    if not isinstance(error, OSError) or error.errno is None:
        return str(error)
    path = error.filename or path
    remedy = _REMEDIES.get(error.errno, _ANY_REMEDY if path else "")
    place = f"{one_line(path)}: " if path else ""
    return f"{place}{error.strerror}. {remedy}".rstrip()


def out_of_disk_space(error: BaseException | None) -> OSError | None:
    """The full disk or quota that lies behind this error, if one does."""
    if error is None or (isinstance(error, OSError) and error.errno in _NO_SPACE):
        return error
    return out_of_disk_space(error.__cause__)


def one_line(name: object) -> str:
    """A user's text, with line breaks and other control characters spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(name))


def first_few(lines: Sequence[str], limit: int = 10) -> str:
    """An indented list for a message."""
    rest = [f"and {len(lines) - limit:,} more"] if len(lines) > limit else []
    return "\n".join(f"  {one_line(line)}" for line in [*lines[:limit], *rest])
