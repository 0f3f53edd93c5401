"""What is known of a backbone without loading it, or torch."""

from dataclasses import dataclass

# The papers use torchvision's first ImageNet weights, which timm's bare name does not mean.
_PAPER_NAMES = {"resnet50": "resnet50.tv_in1k"}


def full_name(backbone: str) -> str:
    return _PAPER_NAMES.get(backbone, backbone)


@dataclass(frozen=True)
class Shapes:
    taps: dict[str, int]  # channels, by the name of the layer
    width: int  # of the embedding
    embedding_is_pooled: bool  # whether the embedding is the mean of the last layer
