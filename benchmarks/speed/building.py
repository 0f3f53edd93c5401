"""A whole build, from listing the images to the last shard, against the bare frozen pass."""

import time
from contextlib import contextmanager

import torch

from featcache.backbones.backbone import load_backbone
from featcache.cache.build.builder import build_cache
from featcache.device.runtime import Runtime
from featcache.progress import shown_by

BUILD_BATCHES_A_BARE_ONE = 5


class BarePasses:
    """A progress display that times bare batches between the build's, on the same machine."""

    def __init__(self, settings):
        self.runtime = Runtime.choose(settings.device, settings.precision)
        side, device = settings.image_size, self.runtime.device
        self.backbone = load_backbone(settings.backbone, side, settings.weights).to(device)
        self.images = torch.rand(self.runtime.inference_batch(side), 3, side, side, device=device)
        self.seconds = self.views = self._calls = 0

    @contextmanager
    def __call__(self, description, total, unit):
        yield self._advance if unit == "views" else lambda _: None

    @torch.no_grad()
    def _advance(self, _):
        self._calls += 1
        if self._calls % BUILD_BATCHES_A_BARE_ONE == 0:
            started = time.perf_counter()
            with self.runtime.autocast():
                self.backbone(self.images).embedding.cpu()
            self.seconds += time.perf_counter() - started
            self.views += len(self.images)


def time_build(settings):
    """The cache's path, and the figures."""
    bare = BarePasses(settings)
    started = time.perf_counter()
    with shown_by(bare):
        built = build_cache(settings)
    seconds = time.perf_counter() - started - bare.seconds
    rate = built.manifest.images * (1 + built.manifest.identity.views) / seconds
    bare_rate = bare.views / bare.seconds
    return built.path, {
        "seconds": seconds,
        "views_a_second": rate,
        "bare_views_a_second": bare_rate,
        "share_of_bare_rate": rate / bare_rate,
    }
