"""Where a network runs, and in which number format."""

import functools
import logging
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.device.drivers import why_unusable
from featcache.errors import SettingsError
from featcache.text import counted

log = logging.getLogger(__name__)

_HALF_FORMATS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Input pixels in a forward pass: what keeps a CPU's caches warm, and a GPU busy.
_BATCH_PIXELS = {"cpu": 8 * 224**2, "cuda": 128 * 224**2}
_LARGEST_BATCH = 128


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Runtime":
        chosen = _device(device)
        return cls(chosen, _native_precision(chosen) if precision == "auto" else precision)

    def __str__(self) -> str:
        return f"{self.device} ({self.hardware}) in {self.precision}"

    @property
    def dtype(self) -> torch.dtype:
        return _HALF_FORMATS.get(self.precision, torch.float32)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def hardware(self) -> str:
        if self.is_cuda:
            return torch.cuda.get_device_name(self.device)
        name = _cpu_fact("model name") or platform.machine()
        return f"{name}, {counted(torch.get_num_threads(), 'thread')}"

    def autocast(self) -> torch.autocast:
        half = _HALF_FORMATS.get(self.precision)
        return torch.autocast(self.device.type, half, enabled=half is not None)

    def inference_batch(self, image_size: int) -> int:
        """Images in a pass without gradients: a power of two, so that a shard is whole batches."""
        fitting = max(1, _BATCH_PIXELS[self.device.type] // image_size**2)
        return min(_LARGEST_BATCH, 1 << (fitting.bit_length() - 1))

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Within this, new events, streams and seeds are this device's, and fp32 is not TF32."""
        if not self.is_cuda:
            yield
            return
        with torch.cuda.device(self.device), _without_tf32():
            yield

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """For many passes of one shape: cuDNN first times its algorithms for each new shape."""
        before = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = True
        try:
            with self.selected():
                yield
        finally:
            torch.backends.cudnn.benchmark = before


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Through pinned memory, so that the host does not wait for a GPU."""
    # A field of a single record counts as contiguous, yet has a stride that torch refuses.
    tensor = torch.from_numpy(array.copy() if array.size == 1 else np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch lets cuDNN round fp32 to TF32, which has only the digits of fp16."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    # Read in the new way and set in the old: any other mix of torch's two interfaces can raise.
    precisions = {cudnn: cudnn.conv.fp32_precision, matmul: matmul.fp32_precision}  # type: ignore[attr-defined]
    backends: list[Any] = [backend for backend in precisions if precisions[backend] == "tf32"]
    for backend in backends:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend in backends:
            backend.allow_tf32 = True


def _device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise SettingsError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if name == "cpu":
        return torch.device("cpu")
    if name == "auto":
        return _best_device()
    number = int(name.partition(":")[2] or 0)
    if problem := why_unusable(number):
        raise SettingsError(f"{problem} Or use --device cpu.")
    if number >= torch.cuda.device_count():
        raise SettingsError(
            f"--device {name} is not there: torch sees {torch.cuda.device_count()} CUDA devices. "
            "Use --device auto."
        )
    return torch.device("cuda", number)


def _best_device() -> torch.device:
    if problem := why_unusable(0):
        _warn_once(f"{problem} Until then the CPU does the work, which is far slower.")
    has_gpu = torch.cuda.is_available() and not problem
    return torch.device("cuda", 0) if has_gpu else torch.device("cpu")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _native_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    # torch also reports bf16 on processors that only emulate it, slower than fp32.
    return "bf16" if {"avx512_bf16", "amx_bf16"} & set(_cpu_fact("flags").split()) else "fp32"


def _cpu_fact(name: str) -> str:
    source = Path("/proc/cpuinfo")
    match = re.search(rf"^{name}\s*: (.*)$", source.read_text() if source.exists() else "", re.M)
    return match[1] if match else ""
