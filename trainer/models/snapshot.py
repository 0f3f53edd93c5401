"""All that some modules hold, kept aside so that it can be put back in place."""

import copy
import sys
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Their objects, such as a logger, a file or a backbone's own hooks, are no state of a model.
_NOT_ENTERED = {*sys.stdlib_module_names, "featcache"}


class Snapshot:
    """Parameters, buffers, modes and plain attributes, down through containers and objects.

    A deep copy would not do: hooks that are closures would go on reading the original.
    """

    def __init__(self, *modules: nn.Module) -> None:
        self._tensors: list[_KeptTensor] = []
        self._holders: list[tuple[Any, Any]] = []  # each with a shallow copy
        pending: list[Any] = list(modules)
        seen: set[int] = set()
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen.add(id(value))
                pending += self._keep(value)

    @torch.no_grad()
    def restore(self) -> bool:
        """Whether anything had changed."""
        changes = [kept.restore() for kept in self._tensors]
        changes += [_refill(holder, contents) for holder, contents in self._holders]
        return any(changes)

    def _keep(self, value: Any) -> list[Any]:
        """Gives what the value holds."""
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self._tensors.append(_KeptTensor(value))
        elif isinstance(value, np.ndarray):
            self._holders.append((value, value.copy()))
        elif isinstance(value, dict | list | set | deque):
            self._holders.append((value, copy.copy(value)))
            return list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, tuple):
            return list(value)
        elif _has_state(value):
            return [vars(value)]
        return []


class _KeptTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._memory = tensor.detach()  # which weight averaging also points to
        self._values = self._memory.clone()
        self._requires_grad = tensor.requires_grad

    def restore(self) -> bool:
        tensor = self._tensor
        has_changed = not _are_equal(tensor.detach(), self._values)
        if tensor.is_leaf:
            tensor.grad = None
            tensor.requires_grad_(self._requires_grad)
        if has_changed or not tensor.is_set_to(self._memory):
            tensor.data = self._memory.copy_(self._values)
        return has_changed


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


def _has_state(value: object) -> bool:
    if isinstance(value, nn.Module | SimpleNamespace):
        return True
    package = type(value).__module__.partition(".")[0]
    return hasattr(value, "__dict__") and not (package in _NOT_ENTERED or isinstance(value, type))


def _refill(holder: Any, contents: Any) -> bool:
    """Whether it took that."""
    if _fingerprint(holder) == _fingerprint(contents):
        return False
    if isinstance(holder, np.ndarray):
        holder[...] = contents
    else:
        holder.clear()
        (holder.update if isinstance(holder, dict | set) else holder.extend)(contents)
    return True


def _fingerprint(holder: Any) -> object:
    if isinstance(holder, np.ndarray):
        return holder.tobytes()
    if isinstance(holder, dict):
        return [(id(key), id(value)) for key, value in holder.items()]
    return set(map(id, holder)) if isinstance(holder, set) else list(map(id, holder))
