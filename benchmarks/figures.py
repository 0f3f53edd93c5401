"""Keeps a benchmark's figures in `results/`, with what they were measured on."""

import importlib.metadata
import json
import os
import platform
import re
import resource
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import featcache

if TYPE_CHECKING:  # torch would count towards a reader's memory
    from featcache.device.runtime import Runtime

RESULTS = Path(__file__).parent / "results"
STATUS = Path("/proc/self/status")
_LIBRARIES = ("dask", "h5py", "numpy", "tensorstore", "timm", "torch", "xxhash", "zarr")


def keep(
    name: str, figures: dict[str, Any], runtime: "Runtime | None" = None, folder: Path = RESULTS
) -> None:
    from featcache.device.runtime import Runtime

    text = as_json(machine(runtime or Runtime.choose("cpu")) | figures)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(text)
    sys.stdout.write(text)


def as_json(figures: dict[str, Any]) -> str:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.5g}"))
    return json.dumps(rounded, indent=2) + "\n"


def machine(runtime: "Runtime") -> dict[str, Any]:
    versions = {"python": platform.python_version(), "dccl": featcache.__version__}
    for name in _LIBRARIES:
        if installed := next(iter(importlib.metadata.distributions(name=name)), None):
            versions[name] = installed.version
    return {
        "hardware": runtime.hardware,
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "load_average": round(os.getloadavg()[0], 1),
        "versions": versions,
    }


def peak_memory() -> int:
    """VmHWM where the kernel has it. `ru_maxrss` is an upper bound: it starts from the parent's."""
    if found := re.search(r"VmHWM:\s*(\d+)", STATUS.read_text() if STATUS.exists() else ""):
        return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def gpu_memory() -> dict[str, int]:
    import torch

    if not torch.cuda.is_initialized():
        return {}
    return {
        # The peaks include what cuDNN borrows to try its algorithms, which follows what is free.
        "peak_gpu_bytes": torch.cuda.max_memory_reserved(),
        "peak_gpu_allocated_bytes": torch.cuda.max_memory_allocated(),
        "steady_gpu_bytes": torch.cuda.memory_reserved(),
    }
