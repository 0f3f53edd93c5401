"""A whole build, from listing the images to the last shard, against the bare frozen pass."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from featcache.backbones.backbone import Frozen, load_backbone
from featcache.cache.build.builder import build_cache
from featcache.device.allocator import keep_freed_memory
from featcache.device.runtime import Runtime
from featcache.progress import Advance, shown_by
from featcache.settings import BuildSettings

BUILD_BATCHES_A_BARE_ONE = 5
BARE_BATCHES_AFTERWARDS = 50


class BarePasses:
    """A progress display that times bare batches between a CPU's build's, as its speed wanders."""

    def __init__(self, settings: BuildSettings) -> None:
        self.runtime = Runtime.choose(settings.device, settings.precision)
        side, device = settings.image_size, self.runtime.device
        backbone = load_backbone(settings.backbone, side, settings.weights).to(device)
        self.frozen = Frozen(backbone, self.runtime)
        self.images = torch.rand(self.runtime.inference_batch(side), 3, side, side, device=device)
        self.seconds = self.views = self._calls = 0

    @contextmanager
    def __call__(self, description: str, total: int | None, unit: str) -> Iterator[Advance]:
        # A GPU's build works on while a bare batch runs, so that time could not be taken off.
        yield self._advance if unit == "views" and not self.runtime.is_cuda else lambda _: None

    def time(self, batches: int) -> None:
        started = time.perf_counter()
        with self.runtime.tuned():
            for _ in range(batches):
                embedding = self.frozen(self.images).embedding
        embedding.cpu()
        self.seconds += time.perf_counter() - started
        self.views += batches * len(self.images)

    def _advance(self, _: int) -> None:
        self._calls += 1
        if self._calls % BUILD_BATCHES_A_BARE_ONE == 0:
            self.time(1)


def built_cache(settings: BuildSettings) -> Path:
    keep_freed_memory()
    return build_cache(settings).path


def time_build(settings: BuildSettings) -> tuple[Path, dict[str, float]]:
    """The cache's path, and the figures."""
    keep_freed_memory()
    bare = BarePasses(settings)
    started = time.perf_counter()
    with shown_by(bare):
        built = build_cache(settings)
    seconds = time.perf_counter() - started - bare.seconds
    if not bare.views:
        bare.time(BARE_BATCHES_AFTERWARDS)
    rate = built.manifest.images * (1 + built.manifest.identity.views) / seconds
    bare_rate = bare.views / bare.seconds
    return built.path, {
        "seconds": seconds,
        "views_a_second": rate,
        "bare_views_a_second": bare_rate,
        "share_of_bare_rate": rate / bare_rate,
    }
