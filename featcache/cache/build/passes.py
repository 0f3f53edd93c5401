"""The frozen network within a build: loaded once in each worker, and given batches of one size."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from featcache.backbones.backbone import Frozen, load_backbone
from featcache.cache.format.identity import Identity
from featcache.cache.outputs import Outputs, downloaded, frozen_outputs
from featcache.device.memory import PassSize
from featcache.device.runtime import Runtime, upload
from featcache.errors import CacheError
from featcache.progress import Advance
from featcache.stores.table import Rows
from featcache.views.parameters import Views

# A worker may run several tasks at once: they decode and write side by side, but share a network.
_network_lock = threading.Lock()
# cuDNN chooses its algorithms, and so its rounding, anew in each thread.
_gpu_thread = ThreadPoolExecutor(1, thread_name_prefix="gpu")


@dataclass(frozen=True)
class PassRunner:
    identity: Identity
    weights_file: Path | None
    runtime: Runtime
    advance: Advance

    def outputs(self, canvases: Tensor, places: Rows, views: Views, probes: int) -> Outputs:
        """On the host, for each of `views` of the canvas at its place."""
        identity, runtime = self.identity, self.runtime
        pieces: list[list[Tensor]] = []

        def compute_the_rest(frozen: Frozen, size: int) -> None:
            for start in range(sum(len(piece[0]) for piece in pieces), len(views), size):
                count = min(size, len(views) - start)
                # Kernels round differently at other batch sizes. A short batch is filled up,
                # so that an image's anchors do not depend on how many others there are.
                rows = start + np.arange(size) % count
                batch = canvases[upload(places[rows], runtime.device)]
                outputs = frozen_outputs(
                    frozen, batch, views[rows], probes if identity.taps else None, identity.cut
                )
                pieces.append([values[:count] for values in outputs])
                self.advance(count)

        def compute() -> None:
            with _network_lock, runtime.tuned():
                frozen, size = frozen_network(
                    identity.backbone,
                    identity.image_size,
                    self.weights_file,
                    identity.weights,
                    runtime,
                )
                size.attempt(functools.partial(compute_the_rest, frozen))

        if runtime.is_cuda:
            _gpu_thread.submit(compute).result()
        else:
            compute()
        return downloaded(Outputs(*map(torch.cat, zip(*pieces, strict=True))), identity.backbone)


@functools.lru_cache(maxsize=1)
def frozen_network(
    name: str, image_size: int, weights_file: Path | None, weights_hash: str, runtime: Runtime
) -> tuple[Frozen, PassSize]:
    backbone = load_backbone(name, image_size, weights_file, quiet=True)
    if backbone.pretrained_hash != weights_hash:
        raise CacheError(
            f"A worker found other weights for {name} than the build began with. "
            "Name one file that every machine sees with --weights."
        )
    size = PassSize(runtime.inference_batch(image_size))
    return Frozen(backbone.to(runtime.device), runtime), size
