"""What is known of a backbone without loading it, or torch."""

import re
from dataclasses import dataclass
from pathlib import Path

HUB, LOCAL = "hf-hub", "local-dir"
# A stored name ends in CORRECTED where we depart from timm's network, for its authors' embedding
# or for five layers. Any other stored name means timm's, which a user asks for with AS_IN_TIMM.
CORRECTED, AS_IN_TIMM = "+dccl", "+timm"

# The papers use torchvision's first ImageNet weights, which timm's bare name does not mean.
_PAPER_NAMES = {"resnet50": "resnet50.tv_in1k"}


def split_source(backbone: str) -> tuple[str | None, str]:
    """None for a name of timm's own."""
    prefix, _, place = backbone.partition(":")
    source = prefix.lower().replace("_", "-")
    return (source, place) if source in (HUB, LOCAL) and place else (None, backbone)


def full_name(backbone: str) -> str:
    """One spelling for each network, which means the same in any working folder."""
    name = timm_name(backbone)
    suffix = backbone.removeprefix(name)
    source, place = split_source(name)
    if source is None:
        return _PAPER_NAMES.get(name, name) + suffix
    return f"{source}:{Path(place).expanduser().resolve() if source == LOCAL else place}{suffix}"


def timm_name(backbone: str) -> str:
    return backbone.removesuffix(CORRECTED).removesuffix(AS_IN_TIMM)


def may_mean(given: str, stored: str) -> bool:
    """A name without a suffix takes a cache or a model as it was made."""
    given = full_name(given)
    return stored in (given.removesuffix(AS_IN_TIMM), given + CORRECTED)


def short_name(backbone: str) -> str:
    """Fit for a folder's name: without its source, its owner or folders, and its weights' tag."""
    last = re.split("[:/]", timm_name(backbone))[-1]
    return re.sub(r"[^\w-]+", "_", last.partition(".")[0] or last)[:80]


@dataclass(frozen=True)
class Shapes:
    taps: dict[str, int]  # channels, by the name of the layer
    width: int  # of the embedding
    embedding_is_pooled: bool  # whether the embedding is the mean of the last layer

    def without_layers(self) -> "Shapes":
        return Shapes({}, self.width, embedding_is_pooled=False)
