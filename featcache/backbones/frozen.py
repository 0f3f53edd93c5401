"""Passes without gradients through a backbone whose weights stay as they are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from featcache.backbones.backbone import Backbone, Features
from featcache.device.runtime import Runtime


class Frozen:
    @torch.no_grad()
    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        self.backbone = backbone
        self.runtime = runtime
        self._folded = backbone.folded(runtime.dtype)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Features:
        with self.autocast():
            features: Features = self.backbone(images, self._folded)
        return features

    def each(self, views: Sequence[Tensor]) -> list[Features]:
        return [self(images) for images in views]

    def autocast(self) -> torch.autocast:
        return self.runtime.autocast()
