"""`--schedule` and `--warmup`: a factor on every learning rate, which follows from the step."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch.optim import Optimizer

from trainer.recipe import Recipe


def rate_factor(recipe: Recipe, step: int) -> float:
    """For the update that follows `step` others."""
    if step < recipe.warmup:
        return (step + 1) / recipe.warmup
    if recipe.schedule == "constant":
        return 1
    done = (step - recipe.warmup) / (recipe.steps - recipe.warmup)
    return 1 - done if recipe.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


@contextmanager
def rates_scaled(optimizers: Iterable[Optimizer], factor: float) -> Iterator[None]:
    """Only while an optimizer updates. A method's scheduler, and a checkpoint, never see it."""
    rates: list[float] = []

    def scale(optimizer: Optimizer, *_: object) -> None:
        rates[:] = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = factor * group["lr"]

    def put_back(optimizer: Optimizer, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    with ExitStack() as hooks:
        for optimizer in optimizers if factor != 1 else ():
            hooks.enter_context(optimizer.register_step_pre_hook(scale))
            hooks.enter_context(optimizer.register_step_post_hook(put_back))
        yield
