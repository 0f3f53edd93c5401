"""The feature cache: datasets, views, backbones, the sketch, stores and building.

The names in `__all__` are the public API, which docs/caches.md describes. Every submodule may
change from one release to the next.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from featcache.anchors.interface import Anchors
    from featcache.dataset import Batch, CachedDataset
    from featcache.errors import CacheError

__version__ = "0.1.0"
__all__ = ["Anchors", "Batch", "CacheError", "CachedDataset"]

# Imported when first used, so that the command's help does not wait for torch.
_HOMES = {
    "Anchors": "featcache.anchors.interface",
    "Batch": "featcache.dataset",
    "CacheError": "featcache.errors",
    "CachedDataset": "featcache.dataset",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
