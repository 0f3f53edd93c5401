"""Keeps a benchmark's figures in `results/`, with what they were measured on."""

import json
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

RESULTS = Path(__file__).parent / "results"
_LIBRARIES = ("dccl", "dask", "h5py", "numpy", "tensorstore", "timm", "torch", "xxhash", "zarr")


def keep(name, figures, runtime=None, folder=RESULTS):
    from featcache.device.runtime import Runtime  # torch would count towards a reader's memory

    record = {
        "hardware": (runtime or Runtime.choose("cpu")).hardware,
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "load_average": round(os.getloadavg()[0], 1),
        "versions": {"python": platform.python_version()} | {x: version(x) for x in _LIBRARIES},
        **figures,
    }
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.5g}"))
    text = json.dumps(rounded, indent=2) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(text)
    sys.stdout.write(text)


def peak_memory():
    """Linux's `ru_maxrss` would start from the parent's peak."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
