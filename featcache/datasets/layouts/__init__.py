"""The ways a dataset lies on disk. A new layout is a module here and a line in `LAYOUTS`."""

from pathlib import Path

from featcache.datasets.layouts import (
    camera_traps,
    class_folders,
    domainnet,
    split_folders,
    spreadsheet,
    wilds,
)
from featcache.datasets.layouts.found import FoundImages, Layout

LAYOUTS: tuple[Layout, ...] = (
    wilds.read_camelyon17,
    wilds.read_iwildcam,
    spreadsheet.read,
    camera_traps.read,
    split_folders.read,
    domainnet.read,
)


def read(source: Path, *, may_be_a_domain: bool = False) -> FoundImages:
    """Read by the first layout that claims the source, or else as plain class folders."""
    for layout in LAYOUTS:
        if found := layout(source):
            return found
    return class_folders.read(source, may_be_a_domain=may_be_a_domain)
