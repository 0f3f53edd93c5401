"""What is known of a backbone without loading it, or torch."""

import re
from dataclasses import dataclass
from pathlib import Path

HUB, LOCAL = "hf-hub", "local-dir"

# The papers use torchvision's first ImageNet weights, which timm's bare name does not mean.
_PAPER_NAMES = {"resnet50": "resnet50.tv_in1k"}


def split_source(backbone: str) -> tuple[str | None, str]:
    """None for a name of timm's own."""
    prefix, _, place = backbone.partition(":")
    source = prefix.lower().replace("_", "-")
    return (source, place) if source in (HUB, LOCAL) and place else (None, backbone)


def full_name(backbone: str) -> str:
    """One spelling for each network, which means the same in any working folder."""
    source, place = split_source(backbone)
    if source is None:
        return _PAPER_NAMES.get(backbone, backbone)
    return f"{source}:{Path(place).expanduser().resolve() if source == LOCAL else place}"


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
