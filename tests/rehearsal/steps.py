"""Reaches into a run between its steps, each of which may be several updates."""

import functools
import itertools
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from trainer.engine.learner import Learner

# One validation, at the end, so that nothing between the steps has cause to wait.
BRIEF = {"steps": 2, "eval_every": 2, "batch_size": 4, "test_domain": "red"}


@contextmanager
def after_steps(actions):
    """Call `actions[n]` when step n has updated the weights. The run must get that far."""
    numbers, pending = itertools.count(1), dict(actions)

    def step(*given, usual=Learner.step):
        terms = usual(*given)
        if action := pending.pop(next(numbers), None):
            action()
        return terms

    with mock.patch.object(Learner, "step", step):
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
    """All between the first step's end and the last's: batches, losses, gradients and averaging.

    The first step may wait, as it sets things up. No validation may fall before the last.
    """
    with ExitStack() as refusal:
        start = functools.partial(refusal.enter_context, waits_refused())
        with after_steps({1: start, last: refusal.close}):
            yield
