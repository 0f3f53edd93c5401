"""A tensor that Python takes for a GPU's.

To C++ it stays the CPU's, or autograd would ask the driver for streams. That is also why
FakeTensorMode cannot serve: it runs no backward pass without a GPU.
"""

import torch
from torch import Tensor

from tests.rehearsal.pretend import rules

HOST, DEVICE = torch.device("cpu"), torch.device("cuda", 0)


class PretendTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device = DEVICE
    is_cuda = True
    is_cpu = False

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        rules.check(operator, args, kwargs)
        if kwargs.get("device"):
            kwargs = kwargs | {"device": HOST}
        # Autocast has had its turn, above this call.
        with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
            return on_device(operator(*args, **kwargs))

    def to(self, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = args[0].device
        source = _ToHost.apply(self, non_blocking) if device == HOST else self
        layout = layout or torch.preserve_format
        return Tensor.to(source, dtype or self.dtype, copy=copy, memory_format=layout)

    def cpu(self):
        return self.to(HOST)

    def cuda(self, *_, **__):
        return self

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if force:
            return self.cpu().numpy(force=True)
        raise TypeError(f"can't convert {DEVICE} device type tensor to numpy.")

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": DEVICE} | options)

    def record_stream(self, stream):
        pass

    def __repr__(self):
        return f"pretended {_host_copy(self)!r}"


class _ToHost(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, non_blocking):
        if not non_blocking:
            rules.note_wait("a copy to the host")
        return _host_copy(tensor)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(DEVICE), None


def on_device(result):
    """An operator's result, with its tensors relabelled. They keep their memory."""
    if type(result) is Tensor:
        return Tensor._make_subclass(PretendTensor, result)
    if isinstance(result, list | tuple):
        return type(result)(map(on_device, result))
    return result


def _host_copy(tensor):
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        return tensor.clone()
