"""Exact anchors of fresh views, at the price of a frozen forward pass."""

from torch import Tensor

from featcache.anchors.interface import Anchors, Fetched
from featcache.backbones.backbone import Backbone, Frozen
from featcache.datasets.images import canvas_size
from featcache.datasets.index import Index
from featcache.device.runtime import Runtime
from featcache.stores.table import Rows
from featcache.views.parameters import Seeds, draw_views


class LiveAnchors:
    def __init__(
        self, frozen: Backbone, index: Index, augment: str, runtime: Runtime, flip: bool = True
    ) -> None:
        frozen.require_layers()
        self.shapes = frozen.shapes
        self._frozen = Frozen(frozen.to(runtime.device), runtime)
        self._index = index
        self._augment = augment
        self._flip = flip

    def fetch(self, rows: Rows, seeds: Seeds) -> Fetched:
        side = canvas_size(self._frozen.backbone.image_size)
        return Fetched(
            draw_views(seeds, self._index.files[rows], side, self._augment, self._flip), {}
        )

    def anchors(self, fetched: Fetched, images: Tensor) -> Anchors:
        embedding, maps = self._frozen(images)
        return Anchors(embedding, list(maps))
