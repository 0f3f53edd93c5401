"""`<domain>/<split>/<class>/<image>`: VLCS and OfficeHome as other toolkits ship them.

The splits are pooled, since the protocol draws its own.
"""

from pathlib import Path

from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.editions import are_domains_of, recognise
from featcache.datasets.folders import subfolders, walk
from featcache.datasets.layouts.class_folders import STRAY
from featcache.datasets.layouts.found import FoundImages, LabelledPath

_SPLITS = {"train", "val", "crossval", "test", "full"}
_HALVES_OF_FULL = {"train", "crossval"}


def read(root: Path) -> FoundImages | None:
    domains = subfolders(root)
    names = [domain.name for domain in domains]
    known = next((known for known in CATALOGUE.values() if are_domains_of(known, names)), None)
    if known is None:
        return None
    splits = {domain.name: {split.name for split in subfolders(domain)} for domain in domains}
    # One such name is no sign: DomainNet has a class "train".
    if not set().union(*splits.values()) <= _SPLITS:
        return None
    tree = walk(root)
    numbered = {str(number): name for number, name in enumerate(known.class_names)}
    rows: list[LabelledPath] = []
    for folder, images in tree.images.items():
        if len(folder) < 3:
            tree.left_out |= dict.fromkeys(images, STRAY)
            continue
        domain, split, label = folder[:3]
        if not (split in _HALVES_OF_FULL and "full" in splits[domain]):
            rows += (LabelledPath(path, domain, numbered.get(label, label)) for path in images)
    if rows and recognise({row.domain for row in rows}, {row.label for row in rows}):
        return FoundImages(root, rows, left_out=tree.left_out)
    return None
