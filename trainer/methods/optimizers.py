"""A run's optimizers, as a method that owns its update gets them."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from featcache.errors import SettingsError

ADAM = "adam"  # the one that a method has unless it builds its own


class Optimizers:
    """Go through `descend`, which also scales the loss where the run is in fp16."""

    def __init__(self, by_name: dict[str, Optimizer], scaler: torch.GradScaler) -> None:
        self._by_name = by_name
        self._scaler = scaler

    def __getitem__(self, name: str) -> Optimizer:
        if name not in self._by_name:
            raise SettingsError(f"The method has no optimizer {name!r}: {list(self._by_name)}.")
        return self._by_name[name]

    def descend(self, loss: Tensor, *names: str) -> None:
        """One update of the optimizers named, or of all. The others take no step."""
        self._forget_gradients()
        self._scaler.scale(loss).backward()
        for name in names or self._by_name:
            groups = self[name].param_groups
            if any(one.grad is not None for group in groups for one in group["params"]):
                self._scaler.step(self[name])
        self._scaler.update()
        self._forget_gradients()

    def reset(self, *names: str) -> None:
        """Forget the moments and the step counts, of the optimizers named or of all."""
        for name in names or self._by_name:
            self[name].state.clear()

    def _forget_gradients(self) -> None:
        for optimizer in self._by_name.values():
            optimizer.zero_grad()
