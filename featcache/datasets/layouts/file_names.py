"""From a path as a table spells it to the file that a person would say it names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from featcache.datasets.folders import IMAGE_SUFFIXES

_SUFFIX_SPELLINGS = {".jpeg": ".jpg", ".jpe": ".jpg", ".jfif": ".jpg", ".tiff": ".tif"}
_WHOLE_NUMBER = re.compile(r"0*(\d+)(\.0)?")


def _folded(name: str) -> str:
    """Without regard to case, Unicode form, percent signs, the kind of space, or .jpeg for .jpg."""
    name = unicodedata.normalize("NFKC", unquote(name, errors="surrogateescape")).casefold()
    stem, suffix = os.path.splitext(re.sub(r"[\s_]+", "_", name.strip()))  # noqa: PTH122
    return stem + _SUFFIX_SPELLINGS.get(suffix, suffix)


def _stem(name: str) -> str:
    folded = _folded(name)
    return folded.rpartition(".")[0] if folded.endswith((*IMAGE_SUFFIXES, ".mpo")) else folded


def _number(name: str) -> str:
    """A spreadsheet saves the id 007 as 7, or as 7.0."""
    whole = _WHOLE_NUMBER.fullmatch(stem := _stem(name))
    return whole[1] if whole else stem


def loose_path(path: str) -> tuple[str, ...]:
    """Equal for a path and for any file that `PathResolver` gives for it."""
    return tuple(map(_number, path.split("/")))


class PathResolver:
    """Finds paths under one root, and lists each folder once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names: dict[tuple[str, Callable[[str], str]], dict[str, list[str]]] = {}

    def find(self, path: str) -> list[str]:
        """The file as spelt, or else all that the path could mean."""
        if os.path.isfile(self.root / path):  # noqa: PTH113, as this one never raises
            return [path]
        *folders, name = path.split("/")
        places = [""]
        for folder in folders:
            places = [f"{at}{found}/" for at in places for found in self._folders(at, folder)]
        # An id may lack a suffix, but a.png is not a.jpg.
        is_id = _stem(name) == _folded(name)
        for key in (_folded, _stem, _number) if is_id else (_folded,):
            paths = [at + found for at in places for found in self._by(key, at).get(key(name), [])]
            if files := [path for path in paths if os.path.isfile(self.root / path)]:  # noqa: PTH113
                return files
        return []

    def _folders(self, place: str, name: str) -> list[str]:
        if os.path.isdir(self.root / place / name):  # noqa: PTH112
            return [name]
        return self._by(_folded, place).get(_folded(name), [])

    def _by(self, key: Callable[[str], str], place: str) -> dict[str, list[str]]:
        if (place, key) not in self._names:
            names = self._names[place, key] = defaultdict(list)
            with suppress(OSError, ValueError):
                for entry in sorted((self.root / place).iterdir()):
                    names[key(entry.name)].append(entry.name)
        return self._names[place, key]
