"""Rows on their way to the device: kept there if they fit, else sent ahead on a side stream."""

import functools
import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

from featcache.device.prefetch import prefetched
from featcache.device.runtime import upload
from featcache.progress import track
from featcache.stores.table import Rows

Item = TypeVar("Item")
Result = TypeVar("Result")
ReadOnHost = Callable[[Rows], NDArray[Any]]
ReadOnDevice = Callable[[Rows], Tensor]

_SHARE_OF_FREE_MEMORY = 0.25
_ROWS_AT_ONCE = 64


class TablePlacement:
    """Keeps whole tables on the device, first come first served, up to `budget` bytes."""

    def __init__(self, device: torch.device, budget: float = 0, threads: int = 1) -> None:
        self.device = device
        self._budget = budget
        self._threads = threads

    @classmethod
    def choose(cls, device: torch.device, resident: bool | None, threads: int) -> "TablePlacement":
        if resident is None and device.type == "cuda":
            return cls(device, _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0], threads)
        return cls(device, math.inf if resident else 0, threads)

    def table(self, name: str, read: ReadOnHost, count: int) -> ReadOnDevice:
        if self._budget:
            first = torch.from_numpy(read(np.arange(1)))
            if count * first.nbytes <= self._budget:
                self._budget -= count * first.nbytes
                whole = first.new_empty((count, *first.shape[1:]), device=self.device)
                self._fill(whole, name, read)
                return lambda rows: whole[upload(rows.astype(np.int64), self.device)]
        return lambda rows: upload(read(rows), self.device)

    def table_of_views(
        self, name: str, read: Callable[[Rows, Rows], NDArray[Any]], rows: int, views: int
    ) -> ReadOnDevice:
        """One table, with view k of row r at `views` r + k."""
        return self.table(name, lambda places: read(*np.divmod(places, views)), rows * views)

    def _fill(self, whole: Tensor, name: str, read: ReadOnHost) -> None:
        pieces = np.split(np.arange(len(whole)), range(_ROWS_AT_ONCE, len(whole), _ROWS_AT_ONCE))
        ahead = prefetched(read, pieces, self._threads)
        with track(f"Loading {name}", len(whole), "rows") as advance, closing(ahead):
            for place, values in zip(whole.split(_ROWS_AT_ONCE), ahead, strict=True):
                place.copy_(torch.from_numpy(values))
                advance(len(values))


def sent_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, device: torch.device
) -> Generator[Result, None, None]:
    """`prefetched`, for work whose results hold tensors on `device` in tuples, lists or dicts.

    On a GPU it runs on a side stream, beside the step. The GPU waits for it; the host never does.
    """
    if device.type != "cuda":
        yield from prefetched(work, items, threads)
        return
    side, main = _side_stream(device), torch.cuda.current_stream(device)

    def work_aside(item: Item) -> tuple[Result, torch.cuda.Event]:
        with torch.cuda.device(device), torch.cuda.stream(side):
            return work(item), side.record_event()

    with closing(prefetched(work_aside, items, threads)) as ahead:
        for result, arrived in ahead:
            main.wait_event(arrived)
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    leaf.record_stream(main)  # or the side stream could reuse its memory too soon
            yield result


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good: torch keeps freed memory for each stream that it was used on."""
    return torch.cuda.Stream(device)
