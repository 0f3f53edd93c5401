"""A run's optimizers, as a method that owns its update gets them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
        *,
        largest_norm: float | None = None,
        is_backbone_frozen: bool = False,
    ) -> None:
        self._by_name = by_name
        self._scaler = scaler
        self._hooks = hooks
        self._largest_norm = largest_norm
        self._is_backbone_frozen = is_backbone_frozen
        self._has_clipped = False  # the gradients at hand

    @staticmethod
    def new(recipe: Recipe, parameters: Iterable[Any], **changes: Any) -> Optimizer:
        """Of the run's kind, rate and decay, but for torch's arguments in `changes`."""
        arguments: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay} | changes
        parameters = list(parameters) or [{"params": []}]  # as of a frozen backbone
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
        if loss.requires_grad or not self._is_backbone_frozen:  # else it is the backbone's alone
            self._scaler.scale(loss).backward()
        stepped = [self[name] for name in names or self._by_name if _with_gradients([self[name]])]
        if self._largest_norm:
            _clip(stepped, self._largest_norm, self._scaler.scale(loss.new_ones(())))
            self._has_clipped = True
        for optimizer in stepped:
            self._scaler.step(optimizer)
        if stepped:
            self._scaler.update()
        self._forget_gradients()

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
        """With no update. Where fp16 overflows they are not finite, and `descend` then skips.

        A frozen parameter's is zero.
        """
        if self._hooks:
            self._hooks.before_gradients()
        parameters = list(parameters)
        tuned = [weight for weight in parameters if weight.requires_grad]
        if not tuned:
            return [torch.zeros_like(weight) for weight in parameters]
        scale = self._scaler.scale(loss.new_ones(()))
        scaled = torch.autograd.grad(scale * loss, tuned, materialize_grads=True)
        found = iter(torch._foreach_div(scaled, scale) if self._scaler.is_enabled() else scaled)
        return [
            next(found) if weight.requires_grad else torch.zeros_like(weight)
            for weight in parameters
        ]

    def reset(self, *names: str) -> None:
        """Forget the moments and the step counts, of the optimizers named or of all."""
        for name in names or self._by_name:
            self[name].state.clear()

    @contextmanager
    def clipping(self) -> Iterator[None]:
        """Within this, an optimizer that a method steps without `descend` is clipped too."""
        with ExitStack() as hooks:
            for optimizer in self._by_name.values() if self._largest_norm else ():
                hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            yield

    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        largest_norm = self._largest_norm
        if self._has_clipped or not largest_norm:
            return None
        closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
        if closure is None:
            _clip([optimizer], largest_norm)
            return None

        def clipped() -> Any:
            loss = closure()
            _clip([optimizer], largest_norm)
            return loss

        return (optimizer,), keywords | {"closure": clipped}

    def _forget_gradients(self) -> None:
        self._has_clipped = False
        for optimizer in self._by_name.values():
            optimizer.zero_grad()


def _with_gradients(optimizers: list[Optimizer]) -> dict[Tensor, Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    weights = (weight for group in groups for weight in group["params"])
    return {weight: weight.grad for weight in weights if weight.grad is not None}


def _clip(optimizers: list[Optimizer], largest_norm: float, scale: Tensor | float = 1) -> None:
    """The gradients keep the loss's `scale`, which the optimizers then take out."""
    gradients = _with_gradients(optimizers)
    if gradients:
        norm = torch.nn.utils.get_total_norm(gradients.values()) / scale
        # After an overflow every optimizer must skip. An infinite norm would zero some instead.
        norm = norm.where(norm.isfinite(), torch.nan)
        torch.nn.utils.clip_grads_with_norm_(list(gradients), largest_norm, norm)
