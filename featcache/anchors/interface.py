"""What training asks of anchors, wherever they come from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor

from featcache.backbones.description import Shapes
from featcache.sketch import sketch
from featcache.stores.table import Rows
from featcache.views.parameters import Seeds, Views


@dataclass(frozen=True)
class Anchors:
    """What the frozen network gave for a batch of views."""

    embedding: Tensor  # float32 (B, D)
    taps: Sequence[Tensor]  # whole maps (B, positions, C), or sketches (B, C, 1 + M)
    sketch_seeds: Tensor | None = None  # None for whole maps
    first_layer: int = 0  # the number of the first of `taps`, among all the network's layers

    def of_last(self, layers: int) -> "Anchors":
        dropped = len(self.taps) - layers
        return replace(self, taps=self.taps[dropped:], first_layer=self.first_layer + dropped)

    def squared_differences(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """For each layer, (C,): the mean over batch and positions of (map - frozen map) squared.

        Exact for whole maps, and an unbiased estimate for sketches. Given fewer maps than there
        are layers, they are the last ones.
        """
        first = len(self.taps) - len(maps)
        return [
            self._squared_difference(layer, feature_map)
            for layer, feature_map in enumerate(maps, first)
        ]

    def _squared_difference(self, layer: int, maps: Tensor) -> Tensor:
        frozen = self.taps[layer]
        if self.sketch_seeds is None:
            return (maps.float() - frozen).square().mean(dim=(0, 1))
        number = self.first_layer + layer
        tuned = sketch(maps, self.sketch_seeds, number, probes=frozen.shape[2] - 1)
        return (tuned - frozen).square().sum(dim=2).mean(dim=0)


class Fetched(NamedTuple):
    """The views to render, and whatever their source has already sent to the device for them."""

    views: Views
    stored: dict[str, Tensor]


class AnchorSource(Protocol):
    @property
    def shapes(self) -> Shapes: ...

    def fetch(self, rows: Rows, seeds: Seeds) -> Fetched:
        """Pick a view of each row by its seed. Runs no network, and is safe in any thread."""

    def anchors(self, fetched: Fetched, images: Tensor) -> Anchors:
        """The anchors of `images`, which are those views rendered, on their device."""
