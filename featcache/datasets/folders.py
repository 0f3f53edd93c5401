"""The files under a folder: each is an image, a junk file, or left out for a stated reason."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from featcache.datasets.images import image_format
from featcache.errors import DatasetError, explained
from featcache.text import counted, some

# A file of such a name is an image, or else an error. Any other is told by its content.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    *(".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
)
UNREADABLE_FORMAT = "in a format that cannot be read (convert any image to JPEG or PNG)"
_NOTES = re.compile(
    r"(eh)?thumbs\.db|icon\r|readme|licen[cs]e|copying|.*:zone\.identifier"
    r"|.*\.(txt|md|rst|csv|tsv|json|jsonl|xml|ya?ml|toml|ini|log|xmp|aae|py|sh|ipynb)",
    re.DOTALL,
)
_SPARE_COPY = re.compile(r"(\.(bak|old|orig|tmp|part|partial|crdownload|thm)|_original|~)$")
_SUFFIX = re.compile(r"\.\d?[a-z][a-z\d]{1,3}$")
_NAMED = 100  # files, in one warning
_SYSTEM_FOLDERS = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
)


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if not is_junk(entry.name) and entry.is_dir()]
    return [folder / name for name in sorted(names)]


@dataclass
class FileTree:
    """What a walk met. Paths are relative to its root, with forward slashes."""

    images: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # by folder
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by path

    def warnings(self) -> list[str]:
        return left_out_warnings(self.left_out)


def left_out_warnings(reasons: Mapping[str, str]) -> list[str]:
    paths = defaultdict(list)
    for path, reason in sorted(reasons.items()):
        paths[reason].append(path)
    return [
        f"Left out {counted(len(group), 'file')} {reason}: {some(group, _NAMED)}"
        for reason, group in paths.items()
    ]


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk(root: Path) -> FileTree:
    tree = FileTree()
    _visit(root, (), frozenset(), tree)
    return tree


def _visit(folder: Path, parts: tuple[str, ...], above: frozenset[Path], tree: FileTree) -> None:
    target = folder.resolve()
    if target in above:  # a link back up would never end
        return
    images = tree.images[parts] = []
    prefix = "".join(f"{part}/" for part in parts)
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not is_junk(entry.name)]
    except OSError as error:
        raise DatasetError(f"Cannot list {explained(error, folder)}") from error
    for entry in entries:
        is_dead_link = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110
        if not is_dead_link and entry.is_dir():
            _visit(folder / entry.name, (*parts, entry.name), above | {target}, tree)
        elif has_image_suffix(entry.name):
            images.append(prefix + entry.name)
        elif is_dead_link:
            tree.left_out[prefix + entry.name] = "linked to nothing"
        elif not _NOTES.fullmatch(entry.name.lower()):
            if reason := _why_no_image(folder / entry.name):
                tree.left_out[prefix + entry.name] = reason
            else:
                images.append(prefix + entry.name)


def _why_no_image(path: Path) -> str | None:
    name = path.name.lower()
    if _SPARE_COPY.search(name):
        return "named as a backup or an unfinished download"
    if not (path.is_file() and os.access(path, os.R_OK)):
        return "that cannot be opened"
    found = image_format(path)
    # A camera's raw file and a slide's scan are TIFFs too, but their first frame is a thumbnail.
    if found is None or (found == "TIFF" and _SUFFIX.search(name)):
        return UNREADABLE_FORMAT
    return None
