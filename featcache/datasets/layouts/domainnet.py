"""DomainNet's class folders, less the duplicates that its official lists leave out.

The lists only choose the images. Labels follow the folders' sorted names, as in DomainBed.
"""

from pathlib import Path

from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.editions import are_domains_of
from featcache.datasets.folders import subfolders
from featcache.datasets.layouts import class_folders
from featcache.datasets.layouts.found import FoundImages
from featcache.text import counted, some

_LIST_FOLDERS = ("splits", "txt")


def read(root: Path) -> FoundImages | None:
    domains = [folder.name for folder in subfolders(root)]
    if not are_domains_of(CATALOGUE["DomainNet"], domains):
        return None
    found = class_folders.read(root, imageless=_LIST_FOLDERS)
    present = {row.path for row in found.rows}
    listed = {}
    for domain in domains:
        lists = [_find(f"{domain}_{split}.txt", root) for split in ("train", "test")]
        files = [path for path in lists if path]
        if len(files) == len(lists):
            listed[domain] = _paths_in(files)
            if absent := sorted(listed[domain] - present):
                found.warnings.append(
                    f"The lists of {domain} name {counted(len(absent), 'absent image')}: "
                    f"{some(absent)}"
                )
        elif files:
            found.warnings.append(
                f"{files[0]} is not used: it takes both {domain}_train.txt and "
                f"{domain}_test.txt to tell the duplicates."
            )
    found.rows = [
        row for row in found.rows if row.domain not in listed or row.path in listed[row.domain]
    ]
    return found


def _find(name: str, root: Path) -> Path | None:
    homes = [root, root.parent] if root.name == "images" else [root]
    places = (home / inner / name for home in homes for inner in ("", *_LIST_FOLDERS))
    return next((place for place in places if place.is_file()), None)


def _paths_in(lists: list[Path]) -> set[str]:
    return {
        line.rsplit(maxsplit=1)[0]
        for path in lists
        for line in path.read_text("utf-8-sig", "surrogateescape").splitlines()
        if line.strip()
    }
