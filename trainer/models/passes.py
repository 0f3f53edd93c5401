"""Passes over whole, unaugmented images, in the same batches wherever a model is scored."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.device.memory import PassSize
from featcache.device.runtime import Runtime
from featcache.device.transfer import sent_ahead
from featcache.stores.table import Rows
from featcache.views.parameters import plain_views
from featcache.views.renderer import render

_CONTEXT = 64  # images, as in DomainBed

Domains = NDArray[np.integer]
Read = Callable[[Rows], Any]  # canvases on the device, or whatever `prepare` takes
Prepare = Callable[[Any], Tensor]


class PlainPasses:
    """`in_context` is for a model whose answer depends on the rest of the batch.

    `prepare` makes the network's input from what is read, where that is no canvas.
    """

    def __init__(
        self,
        image_size: int,
        runtime: Runtime,
        threads: int,
        *,
        in_context: bool = False,
        prepare: Prepare | None = None,
    ) -> None:
        self._prepare = prepare or (lambda canvases: plain_images(canvases, image_size))
        self._runtime = runtime
        self._threads = threads
        self._in_context = in_context
        images = _CONTEXT if in_context else runtime.inference_batch(image_size)
        self._size = PassSize(images, fixed=in_context)

    def outputs(
        self,
        compute: Callable[[Tensor], Sequence[Tensor]],
        pixels: Read,
        rows: Rows,
        domains: Domains,
    ) -> list[Tensor]:
        """Each of the results of `compute`, for all rows in their order, on the CPU."""
        done: list[Rows] = []
        results: list[Sequence[Tensor]] = []

        def compute_the_rest(size: int) -> None:
            if self._in_context:
                batches = _contexts(domains, size)
            else:
                batches = _pieces(np.arange(sum(map(len, done)), len(rows)), size)
            wanted = [rows[places] for places in batches]
            with closing(sent_ahead(pixels, wanted, self._threads, self._runtime.device)) as ahead:
                for places, read in zip(batches, ahead, strict=True):
                    results.append(compute(self._prepare(read)))
                    done.append(places)

        with self._runtime.selected():
            self._size.attempt(compute_the_rest)
        order = torch.from_numpy(np.argsort(np.concatenate(done)))
        return [torch.cat(column).cpu()[order] for column in zip(*results, strict=True)]


def plain_images(canvases: Tensor, image_size: int) -> Tensor:
    return render(canvases, plain_views(*canvases.shape[:2]), image_size)


def _contexts(domains: Domains, size: int) -> list[Rows]:
    # In a folder's order a batch is nearly one class, and would give the label away.
    by_domain = (np.flatnonzero(domains == domain) for domain in np.unique(domains))
    shuffled = (np.random.RandomState(0).permutation(places) for places in by_domain)
    return [batch for places in shuffled for batch in _pieces(places, size)]


def _pieces(places: Rows, size: int) -> list[Rows]:
    return np.split(places, range(size, len(places), size))
