"""What is known of a backbone without loading it, or torch."""

import re
from dataclasses import dataclass

# The papers use torchvision's first ImageNet weights, which timm's bare name does not mean.
_PAPER_NAMES = {"resnet50": "resnet50.tv_in1k"}


def full_name(backbone: str) -> str:
    return _PAPER_NAMES.get(backbone, backbone)


def short_name(backbone: str) -> str:
    """Fit for a folder's name: without its source, its owner or folders, and its weights' tag."""
    last = re.split("[:/]", backbone)[-1]
    return re.sub(r"[^\w-]+", "_", last.partition(".")[0] or last)[:80]


@dataclass(frozen=True)
class Shapes:
    taps: dict[str, int]  # channels, by the name of the layer
    width: int  # of the embedding
    embedding_is_pooled: bool  # whether the embedding is the mean of the last layer

    def without_layers(self) -> "Shapes":
        return Shapes({}, self.width, embedding_is_pooled=False)
