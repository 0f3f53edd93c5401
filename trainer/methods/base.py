"""What the one loop asks of a method, and what it hands it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

from torch import Tensor, nn

from featcache.anchors.interface import Anchors
from featcache.backbones.backbone import Features
from featcache.backbones.description import Shapes
from trainer.recipe import Recipe

Forward = TypeVar("Forward", bound=Callable[..., dict[str, Tensor]])


class Encode(Protocol):
    """The backbone that is being tuned."""

    def __call__(self, images: Tensor) -> Features: ...

    def each(self, views: Sequence[Tensor]) -> list[Features]:
        """As a call for each view, but with the batch norms folded once for all."""


@dataclass(frozen=True)
class Needs:
    fresh_views: int = 1
    anchors: bool = False  # one more view, with the frozen network's outputs for it
    reuse_limit: int | None = None  # uses of one stored view past which a run warns


@dataclass(frozen=True)
class Anchored:
    images: Tensor
    anchors: Anchors


@dataclass(frozen=True)
class Batch:
    labels: Tensor  # (B,)
    domains: Tensor  # (B,)
    fresh: list[Tensor]  # a (B, 3, size, size) in [0, 1] for each fresh view
    anchored: Anchored | None


@dataclass(frozen=True)
class Sizes:
    classes: int
    backbone: Shapes
    anchors: Shapes  # the backbone's own, unless anchors come from another


class Method(nn.Module, ABC):
    """Subclass it, and write `forward`. It runs in float32; only `encode` may not."""

    options: ClassVar[tuple[str, ...]] = ()  # the recipe's fields that it reads
    augment: ClassVar[str] = "standard"
    selection: ClassVar[str] = "swad"  # or "best-validation"

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__()
        self.recipe = recipe
        self.classifier: nn.Module = nn.Linear(sizes.backbone.width, sizes.classes)
        self.weights: dict[str, float] = {}  # by loss term; 1 if absent
        self.rate_factors: dict[str, float] = {}  # by the start of a parameter's name; 1 if absent

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs()

    @classmethod
    def options_in_effect(cls, recipe: Recipe) -> set[str]:
        return set(cls.options)

    @classmethod
    def defaults(cls, paper: Mapping[str, int | float]) -> Mapping[str, int | float]:
        """Its differences from the recipe's defaults, given those of the benchmark."""
        return paper

    @abstractmethod
    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        """The unweighted loss terms, by name."""


def traceable(forward: Forward) -> Forward:
    """Marks a `forward` that does the same on every step, so that it compiles as one graph."""
    vars(forward)["is_traceable"] = True
    return forward


def is_traceable(method: Method) -> bool:
    return hasattr(method.forward, "is_traceable")
