"""What CUDA refuses, in torch's own words, so that a test reads the same on a real GPU."""

import functools

import torch
from torch import Tensor

aten = torch.ops.aten

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs a value to give these operators' result, or its shape.
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_waits_are_errors = False


def set_sync_debug_mode(mode):
    global _waits_are_errors
    _waits_are_errors = mode in ("error", 2)


def note_wait(cause):
    if _waits_are_errors:
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")


def check(operator, args, kwargs):
    """Refuse a call that mixes devices, and note one that makes the host wait."""
    name = operator.overloadpacket
    if name is aten.copy_:
        _check_copy(*args, **kwargs)
    elif name in _INDEXING:
        _check_indexing(operator, *args[:3])
    else:
        _check_devices(operator, args, kwargs)
        if _always_waits(operator):
            note_wait(operator)


@functools.cache
def _always_waits(operator):
    # `lift_fresh` is all that shows of the blocking copy in `torch.tensor(..., device=...)`.
    return operator is aten.lift_fresh.default or not _READS_VALUES.isdisjoint(operator.tags)


def _is_in_backward():
    return torch._C._current_graph_task_id() >= 0


def _check_copy(target, source, non_blocking=False):
    if target.is_cuda != source.is_cuda and not (non_blocking or _is_in_backward()):
        note_wait("a blocking copy")


def _check_indexing(operator, indexed, indices, values=None):
    _check_devices(operator, (indexed, values), {})
    indices = [index for index in indices if index is not None]
    if not indexed.is_cuda:
        raise _mixed_devices(operator)
    has_mask = any(index.dtype == torch.bool for index in indices)
    is_masked_fill = has_mask and len(indices) == 1 and _is_host_number(values)
    if not all(index.is_cuda for index in indices) or (has_mask and not is_masked_fill):
        note_wait("indexing by a mask, or by indices on the host")


def _check_devices(operator, args, kwargs):
    for place, argument in enumerate((*args, *kwargs.values())):
        if not _holds_host_tensor(argument):
            continue
        is_written = place == 0 and operator._schema.is_mutable
        is_plain_number = _is_host_number(argument) and not is_written
        # Derivatives in C++ make their own zeros, on what they take for the device: the CPU.
        if not (is_plain_number or _is_in_backward()):
            raise _mixed_devices(operator)


def _holds_host_tensor(value):
    if type(value) in (list, tuple):
        return any(map(_holds_host_tensor, value))
    return type(value) in (Tensor, torch.nn.Parameter)


def _is_host_number(value):
    return isinstance(value, Tensor) and value.is_cpu and value.ndim == 0


def _mixed_devices(operator):
    return RuntimeError(
        f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu."
    )
