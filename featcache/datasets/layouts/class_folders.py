"""`<domain>/<class>/<image>`. Folders inside a class folder count towards that class."""

import shlex
from collections.abc import Collection
from pathlib import Path

from featcache.datasets.folders import Tree, walk
from featcache.datasets.layouts.found import Found, Row
from featcache.errors import DatasetError
from featcache.text import counted, some

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_DEPTH = 2  # folders between the root and an image


def read(root: Path, imageless: Collection[str] = (), *, may_be_a_domain: bool = False) -> Found:
    """`imageless` names folders that are expected to hold no images.

    With `may_be_a_domain`, a root of `<class>/<image>` is one domain, under its own name.
    """
    tree = walk(root)
    depths = [len(folder) for folder, images in tree.images.items() if images]
    if may_be_a_domain and max(depths, default=0) == _DEPTH - 1:
        tree.images = {(root.name, *folder): images for folder, images in tree.images.items()}
    _require_depth(root, tree)
    found = Found(root, [], tree.warnings())
    strays = []
    for folder, images in tree.images.items():
        if len(folder) < _DEPTH:
            strays += images
        else:
            found.rows += (Row(path, folder[0], folder[1]) for path in images)
    if strays:
        found.warnings.append(
            f"Left out {counted(len(strays), 'image')} in no class folder: {some(sorted(strays))}"
        )
    if empty := [name for name in _empty_folders(tree) if name not in imageless]:
        found.warnings.append(
            f"Left out {counted(len(empty), 'folder')} with no images: {some(empty)}"
        )
    return found


def _empty_folders(tree: Tree) -> list[str]:
    filled = [folder for folder, images in tree.images.items() if images]
    used = {folder[:depth] for folder in filled for depth in range(_DEPTH + 1)}
    return sorted("/".join(folder) for folder in tree.images.keys() - used if len(folder) <= _DEPTH)


def _require_depth(root: Path, tree: Tree) -> None:
    filled = sorted(folder for folder, images in tree.images.items() if images)
    expected = "Expected <domain>/<class>/<image>"
    if not filled:
        raise DatasetError(" ".join([f"{root} holds no images. {expected}.", *tree.warnings()]))
    domains = {folder[0] for folder in filled if len(folder) == _DEPTH}
    too_deep = [folder for folder in filled if len(folder) > _DEPTH and folder[0] not in domains]
    if domains and not too_deep:
        return
    example = too_deep[0] if too_deep else max(filled, key=len)
    if len(example) > _DEPTH and example[1].casefold() in SPLIT_NAMES:
        raise DatasetError(
            f"{expected} under {root}, but its domains are split again, as in "
            f"{min(tree.images[example])}. Runs draw their own splits: merge those folders, or "
            "list the images in a CSV of path,domain,label."
        )
    guess = root.joinpath(*example).parents[_DEPTH - 1] if len(root.parts) > _DEPTH else root
    raise DatasetError(
        f"{expected} under {root}, but found images {counted(len(example), 'folder')} down, such "
        f"as {min(tree.images[example])}. If the domains are the folders in {guess}, give "
        f"--dataset {shlex.quote(str(guess))}. A CSV of path,domain,label fits any other layout."
    )
