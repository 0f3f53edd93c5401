"""A run's optimizers, as a method that owns its update gets them."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from featcache.errors import SettingsError
from trainer.recipe import Recipe

ADAM = "adam"  # the one that a method has unless it builds its own, whatever its kind
KINDS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
_MOMENTUM = 0.9


class UpdateHooks(Protocol):
    """For a loss that is none of the method's, as a teacher's is."""

    def before_update(self, loss: Tensor, names: tuple[str, ...]) -> tuple[Tensor, tuple[str, ...]]:
        """The loss to descend, and the optimizers to step."""

    def before_gradients(self) -> None:
        """A backward pass without an update is about to free the activations."""


class Optimizers:
    """Go through `descend`, which also scales the loss where the run is in fp16."""

    def __init__(
        self,
        by_name: dict[str, Optimizer],
        scaler: torch.GradScaler,
        hooks: UpdateHooks | None = None,
    ) -> None:
        self._by_name = by_name
        self._scaler = scaler
        self._hooks = hooks

    @staticmethod
    def new(recipe: Recipe, parameters: Iterable[Any], **changes: Any) -> Optimizer:
        """Of the run's kind, rate and decay, but for torch's arguments in `changes`."""
        arguments: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay} | changes
        if recipe.optimizer == "sgd":
            # Not fused: where fp16 skips the first update, that leaves the momentum unset.
            arguments.pop("betas", None)
            arguments.setdefault("momentum", _MOMENTUM)
            return torch.optim.SGD(parameters, **arguments)
        optimizer: Optimizer = KINDS[recipe.optimizer](parameters, fused=True, **arguments)
        return optimizer

    def __getitem__(self, name: str) -> Optimizer:
        if name not in self._by_name:
            raise SettingsError(f"The method has no optimizer {name!r}: {list(self._by_name)}.")
        return self._by_name[name]

    def descend(self, loss: Tensor, *names: str) -> None:
        """One update of the optimizers named, or of all. The others take no step."""
        if self._hooks:
            loss, names = self._hooks.before_update(loss, names)
        self._forget_gradients()
        self._scaler.scale(loss).backward()
        for name in names or self._by_name:
            groups = self[name].param_groups
            if any(parameter.grad is not None for group in groups for parameter in group["params"]):
                self._scaler.step(self[name])
        self._scaler.update()
        self._forget_gradients()

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
        """With no update. Where fp16 overflows they are not finite, and `descend` then skips."""
        if self._hooks:
            self._hooks.before_gradients()
        scale = self._scaler.scale(loss.new_ones(()))
        found = torch.autograd.grad(scale * loss, parameters, materialize_grads=True)
        return list(torch._foreach_div(found, scale) if self._scaler.is_enabled() else found)

    def reset(self, *names: str) -> None:
        """Forget the moments and the step counts, of the optimizers named or of all."""
        for name in names or self._by_name:
            self[name].state.clear()

    def _forget_gradients(self) -> None:
        for optimizer in self._by_name.values():
            optimizer.zero_grad()
