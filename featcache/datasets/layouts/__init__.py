"""The ways a dataset lies on disk. A new layout is a module here and a line in `LAYOUTS`."""

from pathlib import Path

from featcache.datasets.layouts import (
    camelyon17,
    camera_traps,
    class_folders,
    domainnet,
    iwildcam,
    split_folders,
    spreadsheet,
)
from featcache.datasets.layouts.found import Found, Layout

LAYOUTS: tuple[Layout, ...] = (
    camelyon17.read,
    iwildcam.read,
    spreadsheet.read,
    camera_traps.read,
    split_folders.read,
    domainnet.read,
)


def read(source: Path, *, may_be_a_domain: bool = False) -> Found:
    """Read by the first layout that claims the source, or else as plain class folders."""
    for layout in LAYOUTS:
        if found := layout(source):
            return found
    return class_folders.read(source, may_be_a_domain=may_be_a_domain)
