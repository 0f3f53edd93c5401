"""Passes over whole, unaugmented images, in the same batches wherever a model is scored."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.device.runtime import Runtime
from featcache.device.transfer import ReadOnDevice, sent_ahead
from featcache.stores.table import Rows
from featcache.views.parameters import plain_views
from featcache.views.renderer import render

_CONTEXT = 64  # images, as in DomainBed


def plain_outputs(
    compute: Callable[[Tensor], Sequence[Tensor]],
    pixels: ReadOnDevice,
    rows: Rows,
    image_size: int,
    runtime: Runtime,
    threads: int,
    contexts: NDArray[np.integer] | None = None,
) -> list[Tensor]:
    """Each of the results of `compute`, for all rows in their order, on the CPU.

    `contexts` gives each row's domain, for a model whose answer depends on the rest of the batch.
    """
    if contexts is None:
        batches = _pieces(np.arange(len(rows)), runtime.inference_batch(image_size))
    else:
        # In a folder's order a batch is nearly one class, and would give the label away.
        domains = (np.flatnonzero(contexts == domain) for domain in np.unique(contexts))
        shuffled = (np.random.RandomState(0).permutation(places) for places in domains)
        batches = [batch for places in shuffled for batch in _pieces(places, _CONTEXT)]
    ahead = sent_ahead(pixels, [rows[places] for places in batches], threads, runtime.device)
    with closing(ahead):
        results = [compute(plain_images(canvases, image_size)) for canvases in ahead]
    order = torch.from_numpy(np.argsort(np.concatenate(batches)))
    return [torch.cat(column).cpu()[order] for column in zip(*results, strict=True)]


def plain_images(canvases: Tensor, image_size: int) -> Tensor:
    return render(canvases, plain_views(*canvases.shape[:2]), image_size)


def _pieces(places: Rows, size: int) -> list[Rows]:
    return np.split(places, range(size, len(places), size))
