"""The names of a cache's files, by which they are told from anybody else's."""

import re
from pathlib import Path

from featcache.cache.format.identity import TABLE_PATTERN
from featcache.durable import PARTIAL_SUFFIX
from featcache.locks import LOCK
from featcache.stores import STORES

MANIFEST = "manifest.json"
INDEX = "index.npz"
VIEWS = "views.npy"
TABLES = "tables"

_TABLE_FILE = re.compile(
    f"{TABLES}/({TABLE_PATTERN})({'|'.join(store.file_pattern for store in STORES.values())})"
)
_PARTIAL = re.compile(rf"\.([^/]+)\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}$")


def is_own(name: str) -> bool:
    """Whether a build writes, or begins to write, a file at this path within a cache."""
    whole = _PARTIAL.sub(r"\1", name)
    return whole in (MANIFEST, INDEX, VIEWS, LOCK) or bool(_TABLE_FILE.fullmatch(whole))


def is_scratch(name: str) -> bool:
    """Whether this is all that a writer leaves when it is killed before its first file."""
    return name == LOCK or (is_own(name) and name.endswith(PARTIAL_SUFFIX))


def has_layout(folder: Path) -> bool:
    """Whether this was a cache, though its manifest is lost. One such name could be anyone's."""
    return sum((folder / name).exists() for name in (MANIFEST, INDEX, VIEWS, TABLES)) >= 3


def own_files(folder: Path) -> list[Path]:
    """The cache's files as they are on disk, whatever its manifest says. Follows no links."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if is_own(path.relative_to(folder).as_posix()) and not path.is_dir()
    ]
