"""What the one loop asks of a method, and what it hands it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from featcache.anchors.interface import Anchors
from featcache.backbones.backbone import Backbone, Features
from featcache.backbones.description import Shapes
from featcache.backbones.lora import add_adapters
from featcache.errors import SettingsError
from trainer.methods.optimizers import ADAM, KINDS, Optimizers
from trainer.recipe import Recipe

_AVERAGE_FROM = 600  # ERM++'s, of 5,000 steps

Distribution = Callable[[np.random.RandomState], Any]


class Encode(Protocol):
    """Passes through the backbone that is being tuned, in the run's precision."""

    @property
    def backbone(self) -> Backbone: ...

    def __call__(self, images: Tensor) -> Features: ...

    def each(self, views: Sequence[Tensor]) -> list[Features]:
        """As a call for each view, but with the batch norms folded once for all."""

    def autocast(self) -> torch.autocast:
        """The same precision, for a network of the method's own."""


@dataclass(frozen=True)
class Needs:
    fresh_views: int = 1
    anchors: bool = False  # one more view, with the frozen network's outputs for it
    reuse_limit: int | None = None  # uses of one stored view past which a run warns
    sources: int = 1  # the fewest source domains
    batch_size: int = 1  # the fewest images from each
    every_source: bool = False  # in every batch, as it keeps state or heads by source
    eager_backbone: bool = False  # never compiled or checkpointed, as it hooks the passes
    whole_network: str | None = None  # why --tune-last cannot serve it: what it does to the images

    @property
    def views(self) -> int:
        """Of each image in a step."""
        return self.fresh_views + self.anchors


@dataclass(frozen=True)
class Anchored:
    images: Tensor
    anchors: Anchors


@dataclass(frozen=True)
class Batch:
    """It holds `batch_size` images of one source domain after another."""

    labels: Tensor  # (B,)
    domains: Tensor  # (B,), numbered as in the whole dataset
    fresh: list[Tensor]  # a (B, 3, size, size) in [0, 1] for each fresh view
    anchored: Anchored | None
    step: int = 0  # the steps taken before this one
    source_count: int = 1
    # (B,): each image's number in the whole dataset, below `Sizes.images`
    rows: Tensor = field(default_factory=lambda: torch.arange(0))

    @property
    def sources(self) -> Tensor:
        """(B,): each image's domain, numbered among the sources alone."""
        places = torch.arange(len(self.labels), device=self.labels.device)
        return places // (len(self.labels) // self.source_count)

    def by_source(self, values: Tensor) -> Tensor:
        """(B, ...) to (sources, batch_size, ...)."""
        return values.reshape(self.source_count, -1, *values.shape[1:])


@dataclass(frozen=True)
class Sizes:
    classes: int
    backbone: Shapes
    anchors: Shapes  # the backbone's own, unless anchors come from another
    sources: tuple[str, ...] = ()  # the source domains' names, in a batch's order
    class_names: tuple[str, ...] = ()  # in the labels' order
    images: int = 0  # in the whole dataset


class Method(nn.Module):
    """Subclass it, and write `forward`. It runs in float32; only `encode` may not."""

    @dataclass(frozen=True)
    class Config:
        """The method's options, with their defaults."""

    benchmark_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # by the benchmark's name
    recipe_defaults: ClassVar[Mapping[str, Any]] = {}  # on every benchmark
    options: ClassVar[tuple[str, ...]] = ()  # built-in methods' options, to add to its `Config`
    # Options whose defaults suit 5,000 steps, and shrink with a shorter run on a user's own data.
    step_options: ClassVar[tuple[str, ...]] = ()
    augment: ClassVar[str] = "standard"
    selection: ClassVar[str] = "swad"  # or another of `SELECTIONS`
    default_backbone: ClassVar[str | None] = None
    live_batch_norm: ClassVar[bool] = False  # the backbone's statistics are not frozen
    predicts_in_context: ClassVar[bool] = False  # an image's logits depend on its batch
    adapts: ClassVar[bool] = False  # prediction learns from its images; also noticed if unsaid
    # What a random search draws, beyond the common space. None holds a setting at its default.
    search_space: ClassVar[Mapping[str, Distribution | None]] = {}
    search_names: ClassVar[Mapping[str, str]] = {}  # DomainBed's, which seed the draws
    # These three speak of one class's own code, and so are not inherited.
    title: ClassVar[str | None] = None  # as papers spell it
    results_version: ClassVar[int | None] = None  # names its runs, in place of its files' hash
    compiles_whole: ClassVar[bool] = False  # `forward` does the same on every step

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__()
        self.recipe = recipe
        self.config = recipe.config
        self.classifier: nn.Module = nn.Linear(sizes.backbone.width, sizes.classes)
        self.weights: dict[str, float] = {}  # by loss term; 1 if absent
        # By the start of a parameter's name, such as "head" or "backbone.layer4"; 1 if absent.
        self.rate_factors: dict[str, float] = {}
        # The steps that `best-average` leaves out, and the same share of a shorter run.
        self.average_from = min(_AVERAGE_FROM, _AVERAGE_FROM * recipe.steps // Recipe.steps)

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs()

    @classmethod
    def settings_without_effect(cls, recipe: Recipe) -> set[str]:
        """The settings and options that the others leave without effect. A run refuses them."""
        return set() if (recipe.selection or cls.selection) == "swad" else {"tolerance"}

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        """The unweighted loss terms, by name. A method with its own `train_step` needs none."""
        raise TypeError(f"{type(self).__name__} must define forward(self, encode, batch).")

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        """One step of training. It gives the terms to log."""
        terms: dict[str, Tensor] = self(encode, batch)
        loss = weighted_sum(terms, self.weights)
        if not (loss.requires_grad or is_tuned(encode.backbone)):
            raise SettingsError(
                f"{self.recipe.algorithm} has nothing to train: its backbone is frozen, and its "
                "loss reaches no parameter of its own. Give the classifier a loss term."
            )
        optimizers.descend(loss)
        return terms

    def build_optimizers(self, backbone: Backbone) -> dict[str, Optimizer]:
        """By name. All are checkpointed."""
        # The backbone's are named as in a saved model: by timm, after "backbone.".
        names = {
            weight: "backbone." + name.removeprefix("network.")
            for name, weight in backbone.named_parameters()
        }
        names |= {weight: name for name, weight in self.named_parameters() if weight not in names}
        factors = self.rate_factors
        for start in factors:
            if not any(_begins(name, start) for name in names.values()):
                raise SettingsError(
                    f"The method has rate_factors for no parameter: {start!r}. The backbone's "
                    f"have names such as {next(iter(names.values()))}."
                )
        by_factor: dict[float, list[nn.Parameter]] = {1: []}
        for weight, name in names.items():
            starts = [start for start in factors if _begins(name, start)]
            longest = max(starts, key=len, default="")
            by_factor.setdefault(factors.get(longest, 1), []).append(weight)
        lr = self.recipe.lr
        groups = [{"params": group, "lr": factor * lr} for factor, group in by_factor.items()]
        return {ADAM: Optimizers.new(self.recipe, groups)}

    def edit_backbone(self, backbone: Backbone) -> None:
        """Change `backbone.network`, timm's plain model, or keep a copy, before the first step."""

    def predict_logits(self, encode: Encode, images: Tensor) -> Tensor:
        """For validation, the test and the saved model. What it changes lasts for one domain."""
        logits: Tensor = self.classifier(encode(images).embedding)
        return logits


def _begins(name: str, start: str) -> bool:
    """A number is taken whole: `blocks.1` is not the start of `blocks.10`."""
    is_within_a_number = start[-1:].isdigit() and name[len(start) :][:1].isdigit()
    return name.startswith(start) and not is_within_a_number


def overrides(method: type[Method], name: str) -> bool:
    return getattr(method, name) is not getattr(Method, name)


def edits_backbone(method: type[Method]) -> bool:
    return overrides(method, "edit_backbone") or method.live_batch_norm


def is_tuned(backbone: Backbone) -> bool:
    return any(weight.requires_grad for weight in backbone.parameters())


def weighted_sum(terms: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    if unknown := weights.keys() - terms.keys():
        raise SettingsError(f"The method has weights for no loss term: {sorted(unknown)}.")
    return torch.stack([weights.get(name, 1) * term for name, term in terms.items()]).sum()


def built(
    method: type[Method], recipe: Recipe, sizes: Sizes, backbone: Backbone
) -> tuple[Method, Backbone]:
    """The method, and the backbone as it wants it: that one, or an edited copy."""
    instance = method(recipe, sizes)
    is_edited = edits_backbone(method)
    if is_edited:
        backbone = backbone.unfolded()
    if recipe.lora:  # before the edit, which may keep a copy
        backbone = backbone if is_edited else copy.deepcopy(backbone)
        name, network = backbone.name, backbone.network
        add_adapters(name, network, recipe.lora, tune_last=recipe.tune_last, seed=recipe.seed)
    if is_edited:
        instance.edit_backbone(backbone)
    return instance, backbone


def optimizers_of(method: Method, backbone: Backbone) -> dict[str, Optimizer]:
    """The method's, held to the recipe, and without the backbone's frozen parameters."""
    recipe = method.recipe
    optimizers = method.build_optimizers(backbone)
    kinds = {type(optimizer) for optimizer in optimizers.values()}
    if recipe.optimizer != Recipe.optimizer and KINDS[recipe.optimizer] not in kinds:
        raise SettingsError(
            f"--optimizer would have no effect on {recipe.algorithm}, which makes its own. Leave "
            "it out, or have the method make them with Optimizers.new."
        )
    groups = [group for optimizer in optimizers.values() for group in optimizer.param_groups]
    ignores_decay = all(group.get("weight_decay") != recipe.weight_decay for group in groups)
    frozen = {weight for weight in backbone.parameters() if not weight.requires_grad}
    for group in groups:
        group["params"] = [weight for weight in group["params"] if weight not in frozen]
        if recipe.weight_decay and ignores_decay:
            group["weight_decay"] = recipe.weight_decay
    return optimizers
