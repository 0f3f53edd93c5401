"""Keeps a benchmark's figures in `results/`, with what they were measured on."""

import json
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

_LIBRARIES = ("dccl", "dask", "h5py", "numpy", "tensorstore", "timm", "torch", "xxhash", "zarr")


def keep(name: str, figures: dict[str, Any]) -> None:
    from featcache.runtime import Runtime  # torch would count towards a reader's memory

    record = {
        "hardware": Runtime.choose("cpu").hardware,
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "load_average": round(os.getloadavg()[0], 1),
        "versions": {"python": platform.python_version()} | {x: version(x) for x in _LIBRARIES},
        **figures,
    }
    text = json.dumps(record, indent=2) + "\n"
    (Path(__file__).parent / "results" / f"{name}.json").write_text(text)
    sys.stdout.write(text)
