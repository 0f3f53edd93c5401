"""Makes torch find one pretended GPU. There is no way back, so it needs a process of its own."""

import contextlib
import functools
import warnings

import torch
import torch._dynamo  # lists the functions of torch.cuda on import, so must see the real ones

from tests.rehearsal.pretend import rules
from tests.rehearsal.pretend.tensor import HOST, on_device

NAME = "a pretended GPU"
_MEMORY_BYTES = 80 * 10**9
# Its kernels last only as long as it does.
_library = torch.library.Library("aten", "IMPL")


class Event:
    def __init__(self, *_, **__):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        rules.note_wait("Event.synchronize")

    def elapsed_time(self, end):
        return 1.0


class Stream:
    def __init__(self, *_, **__):
        pass

    def record_event(self):
        return Event()

    def wait_event(self, event):
        pass

    def synchronize(self):
        rules.note_wait("Stream.synchronize")


def install():
    _answer_for_the_driver()
    _allocate_on_the_host()
    _autocast_as_the_cpu()
    _group_by_the_pretended_device()
    _keep_one_hot_on_the_device()
    torch.Tensor.pin_memory = torch.Tensor.clone
    # Module.to would otherwise assign to `parameter.data`, which cannot change a tensor's class.
    torch.__future__.set_swap_module_params_on_conversion(True)


def _answer_for_the_driver():
    answers = {
        "_lazy_init": None,
        "current_device": 0,
        "device_count": 1,
        "get_arch_list": ["sm_90"],
        "get_device_capability": (9, 0),
        "get_device_name": NAME,
        "get_rng_state": None,
        "is_available": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "set_device": None,
        "set_rng_state": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    torch.cuda.Event = Event
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.device = torch.cuda.stream = contextlib.nullcontext
    torch.cuda.synchronize = lambda device=None: rules.note_wait("torch.cuda.synchronize")
    torch.cuda.set_sync_debug_mode = rules.set_sync_debug_mode
    torch._C._ensureCUDADeviceGuardSet()


def _always(answer):
    return lambda *_, **__: answer


def _allocate_on_the_host():
    """Every factory, and every copy to a device, starts with one of these two operators."""

    def allocate(operator, *args, **kwargs):
        return on_device(operator(*args, **kwargs | {"device": HOST}))

    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for operator in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
            _library.impl(operator, functools.partial(allocate, operator), "CUDA")


def _autocast_as_the_cpu():
    def for_the_cpu(function):
        return lambda device_type="cuda", *args, **kwargs: function("cpu", *args, **kwargs)

    for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, for_the_cpu(getattr(torch, name)))


def _group_by_the_pretended_device():
    """Optimizers ask C++ for their parameters' device, and send the loss scale there."""
    group = torch._C._group_tensors_by_device_and_dtype

    def regroup(*args):
        return {
            (lists[0][0].device, dtype): (lists, indices)
            for (_, dtype), (lists, indices) in group(*args).items()
        }

    torch._C._group_tensors_by_device_and_dtype = regroup


def _keep_one_hot_on_the_device():
    """In C++ it compares its labels with a range that it makes on the CPU."""
    on_host = torch.nn.functional.one_hot

    def one_hot(labels, num_classes=-1):
        if not labels.is_cuda:
            return on_host(labels, num_classes)
        if num_classes == -1:
            rules.note_wait("one_hot without num_classes")
        return on_device(on_host(labels.to(HOST, non_blocking=True), num_classes))

    torch.nn.functional.one_hot = one_hot
