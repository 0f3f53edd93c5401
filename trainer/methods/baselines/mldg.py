"""MLDG (Li et al. 2018), to first order, as DomainBed ran it for its published rows."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.methods import Batch, Encode, Erm, Needs, Optimizers, Recipe, option
from trainer.methods.sampling import ring
from trainer.methods.schedule import rate_factor


class Mldg(Erm):
    """Asks that a step on one source help on another (Li et al. 2018)."""

    @dataclass(frozen=True)
    class Config:
        beta: float = option(1.0, "The weight of the loss after the trial step.", minimum=0)

    search_space: ClassVar = {"beta": lambda random: 10 ** random.uniform(-1, 1)}
    search_names: ClassVar = {"beta": "mldg_beta"}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2)

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        images, labels = batch.by_source(batch.fresh[0]), batch.by_source(batch.labels)
        parameters = [*encode.backbone.parameters(), *self.parameters()]
        weights: list[Tensor] = [weight for weight in parameters if weight.requires_grad]
        start = [weight.detach().clone() for weight in weights]
        total = [torch.zeros_like(weight) for weight in weights]
        losses: dict[str, list[Tensor]] = {"ce": [], "meta": []}

        def add_gradient(term: str, source: int, factor: float) -> list[Tensor]:
            logits = self.classifier(encode(images[source]).embedding)
            losses[term].append(F.cross_entropy(logits, labels[source]))
            gradients = optimizers.gradients(losses[term][-1], weights)
            torch._foreach_add_(total, gradients, alpha=factor / len(images))
            return gradients

        for first, second in ring(len(images)):
            self._take_trial_step(weights, add_gradient("ce", first, 1), batch.step)
            add_gradient("meta", second, self.config.beta)
            with torch.no_grad():
                torch._foreach_copy_(weights, start)
        # A stand-in loss, whose gradient is the total.
        pairs = zip(weights, total, strict=True)
        optimizers.descend(torch.stack([(weight * slope).sum() for weight, slope in pairs]).sum())
        return {term: torch.stack(values).mean() for term, values in losses.items()}

    def _take_trial_step(self, weights: list[Tensor], gradients: list[Tensor], step: int) -> None:
        """The first of a new optimizer."""
        for weight, gradient in zip(weights, gradients, strict=True):
            # A fused optimizer needs the weight's layout. And fp16 may have overflowed.
            weight.grad = torch.empty_like(weight).copy_(gradient).nan_to_num_(0, 0, 0)
        lr = self.recipe.lr * rate_factor(self.recipe, step)
        trial = Optimizers.new(self.recipe, weights, lr=lr)
        trial.step()
        trial.zero_grad()
