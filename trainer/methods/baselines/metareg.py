"""Our definition of MetaReg (after Balaji et al. 2018), with both of its phases in one run."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from featcache.backbones.backbone import Backbone
from featcache.errors import SettingsError
from trainer.losses.domains import risks
from trainer.methods import Batch, Encode, Erm, Needs, Optimizers, Recipe, Sizes, option
from trainer.methods.optimizers import ADAM
from trainer.methods.sampling import ring

_PENALTY = "penalty"  # its optimizer
_MOMENTUM = 0.9


class MetaReg(Erm):
    """Our definition: learns an L1 penalty on the classifier, then trains afresh under it."""

    @dataclass(frozen=True)
    class Config:
        meta_steps: int | None = option(
            None, "The first steps, which learn the penalty: half of the run.", minimum=0
        )
        meta_lr: float = option(1e-3, "The penalty's learning rate.", above=0)
        inner_steps: int = option(
            3, "The trial steps of a source's classifier.", minimum=1, maximum=1000
        )
        inner_lr: float = option(1e-3, "Their learning rate.", above=0)

    # Each phase is as long as another method's run.
    recipe_defaults: ClassVar = {"steps": 2 * Recipe.steps}
    benchmark_defaults: ClassVar = {"DomainNet": {"steps": 30_000}}

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.meta_steps = self.config.meta_steps
        if self.meta_steps is None:
            self.meta_steps = recipe.steps // 2
        if self.meta_steps >= recipe.steps:
            raise SettingsError(
                f"meta_steps={self.meta_steps} leaves {recipe.algorithm} none of its "
                f"{recipe.steps} steps to train its model. Lower it, or raise --steps."
            )
        if (recipe.selection or self.selection) == "swad":
            raise SettingsError(
                f"{recipe.algorithm}'s model stands still while its penalty is learnt, and SWAD "
                "would take that for a valley. To average weights, use --selection best-average."
            )
        self.average_from += self.meta_steps
        width = sizes.backbone.width
        self.source_classifiers = nn.ModuleList(
            nn.Linear(width, sizes.classes) for _ in sizes.sources
        )
        self.strengths = nn.Parameter(torch.zeros(sizes.classes, width))

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2, every_source=True)

    def build_optimizers(self, backbone: Backbone) -> dict[str, Optimizer]:
        # Not in `edit_backbone`, which would unfold the batch norms and slow every step.
        self.meta_backbone = copy.deepcopy(backbone).requires_grad_(False)
        network = nn.ModuleList([backbone, self.classifier, self.source_classifiers])
        return {
            ADAM: Optimizers.new(self.recipe, network.parameters()),
            _PENALTY: torch.optim.SGD([self.strengths], self.config.meta_lr, _MOMENTUM),
        }

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        weight = cast(nn.Linear, self.classifier).weight
        return super().forward(encode, batch) | {
            "penalty": penalty(weight, self.strengths.detach())
        }

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        if batch.step < self.meta_steps:
            return self._learn_penalty(encode, batch, optimizers)
        if batch.step == self.meta_steps:
            optimizers.reset()
        return super().train_step(encode, batch, optimizers)

    def _learn_penalty(
        self, encode: Encode, batch: Batch, optimizers: Optimizers
    ) -> dict[str, Tensor]:
        heads = cast(list[nn.Linear], list(self.source_classifiers))
        # Between these steps the backbone has its first weights, so none of them can be selected.
        with _swapped(encode.backbone, self.meta_backbone):
            embeddings = batch.by_source(encode(batch.fresh[0]).embedding)
            logits = torch.cat([head(rows) for head, rows in zip(heads, embeddings, strict=True)])
            ce = risks(logits, batch.labels, batch.source_count).mean()
            optimizers.descend(ce, ADAM)

        embeddings, labels = embeddings.detach(), batch.by_source(batch.labels)
        first, second = ring(batch.source_count)[0]
        head = heads[first]

        def risk_on(source: int) -> Callable[[Tensor], Tensor]:
            return lambda weight: F.cross_entropy(
                F.linear(embeddings[source], weight, head.bias.detach()), labels[source]
            )

        meta = risk_on(second)(self.after_trial_steps(head.weight, risk_on(first)))
        optimizers.descend(meta, _PENALTY)
        self.strengths.detach().clamp_(min=0)  # or the penalty would have no lower bound
        return {"ce": ce, "meta": meta}

    def after_trial_steps(self, weight: Tensor, risk: Callable[[Tensor], Tensor]) -> Tensor:
        """Where SGD on the risk and the penalty takes `weight`, as a function of the strengths."""
        weight = weight.detach().requires_grad_()
        for _ in range(self.config.inner_steps):
            loss = risk(weight) + penalty(weight, self.strengths)
            (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
            weight = weight - self.config.inner_lr * gradient
        return weight


def penalty(weight: Tensor, strengths: Tensor) -> Tensor:
    """The weighted L1 norm, written so that a second derivative has no sign to go through."""
    return (strengths * weight * weight.detach().sign()).sum()


@contextmanager
def _swapped(one: nn.Module, other: nn.Module) -> Iterator[None]:
    """Within this, each has the other's weights."""
    these, those = ([weight.detach() for weight in side.parameters()] for side in (one, other))

    def swap() -> None:
        held = [weight.clone() for weight in these]
        torch._foreach_copy_(these, those)
        torch._foreach_copy_(those, held)

    swap()
    try:
        yield
    finally:
        swap()
