"""The images under a folder, by their names alone, past the litter that systems leave there."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from featcache.errors import DatasetError
from featcache.text import counted, some

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    *(".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
)
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".svg", ".psd", ".dng", ".cr2", ".nef", ".dcm")
_SYSTEM_FOLDERS = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if not is_litter(entry.name) and entry.is_dir()]
    return [folder / name for name in sorted(names)]


@dataclass
class Tree:
    """What a walk met. Paths are relative to its root, with forward slashes."""

    images: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # by folder
    unsupported: list[str] = field(default_factory=list)
    dead_links: list[str] = field(default_factory=list)

    def warnings(self) -> list[str]:
        left_out = {"in a format that cannot be read": self.unsupported}
        left_out["linked to nothing"] = self.dead_links
        return [
            f"Left out {counted(len(paths), 'file')} {reason}: {some(sorted(paths))}"
            for reason, paths in left_out.items()
            if paths
        ]


def walk(root: Path) -> Tree:
    tree = Tree()
    _visit(root, (), frozenset(), tree)
    return tree


def _visit(folder: Path, parts: tuple[str, ...], above: frozenset[Path], tree: Tree) -> None:
    target = folder.resolve()
    if target in above:  # a link back up would never end
        return
    images = tree.images[parts] = []
    prefix = "".join(f"{part}/" for part in parts)
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not is_litter(entry.name)]
    except OSError as error:
        raise DatasetError(f"Cannot list {folder}: {error.strerror}.") from error
    for entry in entries:
        name = entry.name.lower()
        is_dead_link = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110
        if not is_dead_link and entry.is_dir():
            _visit(folder / entry.name, (*parts, entry.name), above | {target}, tree)
        elif name.endswith(IMAGE_SUFFIXES):
            images.append(prefix + entry.name)
        elif name.endswith(_UNSUPPORTED_SUFFIXES):
            tree.unsupported.append(prefix + entry.name)
        elif is_dead_link:
            tree.dead_links.append(prefix + entry.name)
