"""Reaches into a run through torch's optimizer hooks, whichever module holds the loop."""

import functools
import itertools
from contextlib import ExitStack, contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

# One validation, at the end, so that nothing between the steps has cause to wait.
BRIEF = {"steps": 2, "eval_every": 2, "batch_size": 4, "test_domain": "red"}


@contextmanager
def after_steps(actions):
    """Call `actions[n]` when step n has updated the weights. The run must get that far."""
    numbers, pending = itertools.count(1), dict(actions)

    def act(optimizer, args, kwargs):
        is_probe = isinstance(optimizer, torch.optim.LBFGS)
        if not is_probe and (action := pending.pop(next(numbers), None)):
            action()

    with register_optimizer_step_post_hook(act):
        yield
    assert not pending, f"The run never took the steps {list(pending)}."


@contextmanager
def waits_refused():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def waits_refused_in_steps(last=BRIEF["steps"]):
    """All between the first update and the last: batches, losses, gradients and averaging.

    The first step may wait, as it sets things up. No validation may fall before the last.
    """
    with ExitStack() as refusal:
        start = functools.partial(refusal.enter_context, waits_refused())
        with after_steps({1: start, last: refusal.close}):
            yield
