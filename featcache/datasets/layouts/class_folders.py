"""`<domain>/<class>/<image>`. Folders inside a class folder count towards that class.

Between a domain and its classes may stand `images`, or splits. Those may stand above it too.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from featcache.datasets.catalogue import bare
from featcache.datasets.folders import has_image_suffix, is_junk, subfolders, walk
from featcache.datasets.layouts.found import FoundImages, LabelledPath
from featcache.datasets.own_split import is_split, split_names
from featcache.errors import DatasetError
from featcache.text import counted, some

STRAY = "in no class folder"

_WRAPPERS = {"images", "image", "imgs", "img", "jpegimages", "data"}
_EXPECTED = "Expected <domain>/<class>/<image>"
_DEPTH = 2  # folders between the root and an image

FolderParts = tuple[str, ...]


class OtherLayoutError(DatasetError):
    """The images lie otherwise. `guesses` are places that the user may have meant."""

    def __init__(self, message: str, guesses: Iterable[Path] = ()) -> None:
        super().__init__(message)
        self.guesses = guesses


def read(
    root: Path, imageless: Collection[str] = (), *, may_be_a_domain: bool = False
) -> FoundImages:
    """`imageless` names folders that are expected to hold no images.

    With `may_be_a_domain`, a root of `<class>/<image>` is one domain, under its own name.
    """
    tree = walk(root)
    filled = {folder: images for folder, images in sorted(tree.images.items()) if images}
    if not filled:
        message = " ".join([f"{root} holds no images. {_EXPECTED}.", *tree.warnings()])
        raise DatasetError(message)
    # Files without a suffix, which may be anything's thumbnails, do not overrule those with one.
    telling = [folder for folder in filled if any(map(has_image_suffix, filled[folder]))]
    telling = telling or list(filled)
    above = (root.name,) if may_be_a_domain and max(map(len, telling)) == _DEPTH - 1 else ()
    places = {folder: above + folder for folder in filled} if above else _unwrapped(filled)
    if not any(len(place) == _DEPTH for place in places.values()):
        places = _below_splits(filled) or places

    domains = {place[0] for place in places.values() if len(place) == _DEPTH}
    too_deep = [
        folder
        for folder in telling
        if len(places[folder]) > _DEPTH and places[folder][0] not in domains
    ]
    if too_deep or not domains:
        _refuse_uneven_splits(root, too_deep)
        example = too_deep[0] if too_deep else max(telling, key=len)
        raise OtherLayoutError(
            f"{_EXPECTED} under {root}, but found images {counted(len(example), 'folder')} down, "
            f"such as {min(filled[example])}.",
            _guesses(root, example),
        )
    found = FoundImages(root, [], left_out=tree.left_out)
    for folder, images in filled.items():
        if len(place := places[folder]) < _DEPTH or place[0] not in domains:
            found.left_out |= dict.fromkeys(images, STRAY)
        else:
            found.rows += (LabelledPath(path, place[0], place[1]) for path in images)
    _check_classes(found)
    between: set[str] = set()
    for folder, place in places.items():
        start = 1 if folder[:1] == place[:1] else 0
        between.update(folder[start : start + len(folder) - len(place)] if place else ())
    empty = _empty_folders(tree.images, filled, _DEPTH - len(above), between)
    if empty := [name for name in empty if name not in imageless]:
        found.warnings.append(
            f"Left out {counted(len(empty), 'folder')} with no images: {some(empty)}"
        )
    return found


def _unwrapped(filled: Iterable[FolderParts]) -> dict[FolderParts, FolderParts]:
    """Each folder's place, once what stands between a domain and its classes is taken out."""
    by_domain = defaultdict(list)
    for folder in filled:
        by_domain[folder[:1]].append(folder)
    places: dict[FolderParts, FolderParts] = {}
    for domain, folders in by_domain.items():
        start = 1
        while _is_wrapping([folder[start:] for folder in folders if folder[start:]], domain):
            start += 1
        places |= {folder: domain + folder[start:] for folder in folders}
    return places


def _is_wrapping(inside: list[FolderParts], domain: FolderParts) -> bool:
    names = {folder[0] for folder in inside}
    if not any(len(folder) > 1 for folder in inside):
        return False
    if len(names) > 1:
        return set(split_names(names)) == names
    (name,) = names
    if (name,) in inside:
        # With images of its own it is a class, even "train", but for strays in a plain wrapper.
        return bare(name) in _WRAPPERS and len({folder[1] for folder in inside if folder[1:]}) > 1
    return is_split(name) or bare(name) in _WRAPPERS or name in domain


def _below_splits(filled: Collection[FolderParts]) -> dict[FolderParts, FolderParts]:
    """Each folder's place in `<split>/<domain>/<class>`; none if they do not lie so."""
    outer = {folder[0] for folder in filled if len(folder) > _DEPTH}
    splits = split_names(outer)
    if len(splits) < max(2, len(outer)):
        return {}
    inside = [folder for folder in filled if folder and folder[0] in splits]
    inner = _unwrapped({folder[1:] for folder in inside})
    places: dict[FolderParts, FolderParts] = dict.fromkeys(filled, ())
    places |= {folder: inner[folder[1:]] for folder in inside}
    # In `<split>/<class>/<session>`, what would be taken for a class is in one split alone.
    classes = {(folder[0], places[folder][1]) for folder in inside if places[folder][1:]}
    return places if len({label for _, label in classes}) < len(classes) else {}


def _refuse_uneven_splits(root: Path, too_deep: list[FolderParts]) -> None:
    """No one split is suggested: it would read well, and the others' images would go unused."""
    if len(splits := split_names({folder[0] for folder in too_deep})) > 1:
        raise OtherLayoutError(
            f"The folders {some(splits)} in {root} are splits, so all images must lie in them, as "
            "<split>/<domain>/<class>/<image> or as <split>/<class>/<image>.",
            _tables(root),
        )


def _check_classes(found: FoundImages) -> None:
    """Splits are no classes, though one of many classes may well be "train"."""
    classes = defaultdict(set)
    for domain, label in {(row.domain, row.label) for row in found.rows}:
        classes[domain].add(label)
    everywhere = set().union(*classes.values())
    for names in (everywhere, *classes.values()):
        splits = split_names(names)
        if len(set(map(bare, splits))) > 1 and 2 * len(splits) > len(names):
            example = min(row.path for row in found.rows if row.label in splits)
            raise OtherLayoutError(
                f"{_EXPECTED} under {found.root}, but {some(splits)} are splits, not classes, so "
                f"images such as {example} have no label.",
                _tables(found.root),
            )
    if len(set(map(bare, splits := split_names(everywhere)))) > 1:
        found.warnings.append(
            f"The classes {some(splits)} sound like splits. If they are, move their images into "
            "class folders."
        )


def _empty_folders(
    folders: Iterable[FolderParts],
    filled: Iterable[FolderParts],
    depth: int,
    between: Collection[str],
) -> list[str]:
    """Those that would have been domains or classes."""
    used = {folder[:length] for folder in filled for length in range(len(folder) + 1)}
    return sorted(
        "/".join(folder)
        for folder in set(folders) - used
        if sum(name not in between for name in folder) <= depth
    )


def _guesses(root: Path, example: FolderParts) -> Iterator[Path]:
    yield from _tables(root)
    yield from (root.joinpath(*example[:length]) for length in range(1, len(example) - 1))
    # A folder above is a domain only if it has a twin: walking all of a home would take long.
    inner = root.joinpath(*example)
    for domain in (root, *root.parents[:2]) if len(example) < _DEPTH else ():
        with suppress(OSError):
            others = (other for other in subfolders(domain.parent) if not other.samefile(domain))
            if inner != domain and any((o / inner.relative_to(domain)).is_dir() for o in others):
                yield domain.parent


def _tables(root: Path) -> list[Path]:
    tables = (file for file in root.iterdir() if file.suffix.lower() in (".csv", ".tsv", ".txt"))
    return sorted(file for file in tables if not is_junk(file.name))
