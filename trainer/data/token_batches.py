"""Batches for --tune-last, whose views are the tokens that enter the trained blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featcache.anchors.interface import Fetched
from featcache.backbones.backbone import Backbone
from featcache.backbones.patches import Patches
from featcache.backbones.sealed import sealed
from featcache.cache.outputs import dequantized
from featcache.cache.reader import Cache
from featcache.device.runtime import Runtime, upload
from featcache.device.transfer import ReadOnDevice, TablePlacement
from featcache.stores.table import Rows
from trainer.data.batches import Batches, Words
from trainer.methods.base import Anchored

Quantized = tuple[Tensor, Tensor]  # values and scales, which stay small until a step takes them


class StoredTokens:
    """A cache's tokens on the device, resident or streamed."""

    def __init__(self, cache: Cache, placement: TablePlacement) -> None:
        self.views = cache.identity.views
        reads: dict[str, Callable[..., Any]] = {
            "tokens": cache.token_values,
            "token scales": cache.token_scales,
        }
        # The views' come first to the device's memory, since every step reads them.
        self._of_views: list[ReadOnDevice] = [
            placement.table_of_views(f"views' {name}", read, len(cache), self.views)
            for name, read in reads.items()
            if self.views
        ]
        self._plain: list[ReadOnDevice] = [
            placement.table(name, read, len(cache)) for name, read in reads.items()
        ]

    def plain(self, rows: Rows) -> Quantized:
        values, scales = (read(rows) for read in self._plain)
        return values, scales

    def of_views(self, rows: Rows, numbers: Rows) -> Quantized:
        values, scales = (read(self.views * rows + numbers) for read in self._of_views)
        return values, scales


def as_view(tokens: Quantized) -> Tensor:
    return sealed(dequantized(*tokens))


def _only(tokens: Quantized, places: Tensor | None) -> Quantized:
    if places is None:
        return tokens
    values, scales = tokens
    images = torch.arange(len(places), device=places.device)[:, None]
    return values[images, places], scales[images, places]


@dataclass(frozen=True, kw_only=True)
class StoredTokenBatches(Batches):
    """An image's views in a step are all different. Without stored views, it is the plain one."""

    tokens: StoredTokens
    layers: int  # that have maps, above the cut
    patches: Patches | None  # that the recipe may drop

    def read_plain(self, rows: Rows) -> Any:
        return self.tokens.plain(rows)

    def plain_input(self, read: Any) -> Tensor:
        return as_view(read)

    def _read_views(self, rows: Rows, words: Words) -> tuple[Any, Fetched | None]:
        views, fetched = self._read_tokens(rows, words)
        return [(tokens, self._kept_places(rows, words)) for tokens in views], fetched

    def _kept_places(self, rows: Rows, words: Words) -> Tensor | None:
        """(B, tokens kept), in their order."""
        if not (self.patches and (share := self.recipe.drop_patches)):
            return None
        first, total = self.patches
        drawn = words((len(rows), total)).argsort(axis=1)[:, : self.patches.kept(share)]
        always = np.tile(np.arange(first), (len(rows), 1))
        return upload(np.hstack([always, first + np.sort(drawn)]), self.device)

    def _read_tokens(self, rows: Rows, words: Words) -> tuple[list[Quantized], Fetched | None]:
        if not (stored := self.tokens.views):
            return [self.tokens.plain(rows) for _ in range(self.fresh_views)], None
        count = self.fresh_views + (self.anchors is not None)
        numbers = words((stored, len(rows))).argsort(axis=0)[:count]
        # A seed below the number of views picks that view.
        fetched = self.anchors.fetch(rows, numbers[-1].astype(np.uint64)) if self.anchors else None
        return [self.tokens.of_views(rows, of_view) for of_view in numbers], fetched

    def _render_views(
        self, views: Any, fetched: Fetched | None
    ) -> tuple[list[Tensor], Anchored | None]:
        fresh = [as_view(_only(tokens, places)) for tokens, places in views]
        if not (self.anchors and fetched):
            return fresh, None
        anchors = self.anchors.anchors(fetched, fresh[-1])
        return fresh[:-1], Anchored(fresh[-1], anchors.of_last(self.layers))


@dataclass(frozen=True, kw_only=True)
class LiveTokenBatches(Batches):
    """Each view goes through the frozen blocks once, without gradients."""

    backbone: Backbone
    runtime: Runtime
    layers: int | None  # that have maps, above the cut; None for another network's anchors
    shares_pass: bool  # the anchors' network has the same frozen blocks, and takes the tokens

    def _render_views(
        self, views: Any, fetched: Fetched | None
    ) -> tuple[list[Tensor], Anchored | None]:
        images = self._images(views)
        with self.runtime.autocast():
            fresh = [sealed(self.backbone.tokens(view)) for view in images]
        if not (self.anchors and fetched):
            return fresh, None
        anchors = self.anchors.anchors(fetched, fresh[-1] if self.shares_pass else images[-1])
        anchors = anchors.of_last(self.layers) if self.layers else anchors
        return fresh[:-1], Anchored(fresh[-1], anchors)
