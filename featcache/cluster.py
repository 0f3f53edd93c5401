"""Dask clusters: one of our own on this machine, or someone's that is already running."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
import torch
from distributed import Client, Nanny, Scheduler, Security, SpecCluster

from featcache.errors import DcclError

LOOPBACK = "127.0.0.1"


@contextmanager
def cluster_client(scheduler: str | None, workers: int | None, device: str) -> Iterator[Client]:
    """A client of the scheduler given, or else of a local cluster that ends with the block."""
    if scheduler:
        with connect(scheduler) as client:
            yield client
    else:
        with local_cluster(workers, device) as cluster, Client(cluster) as client:
            yield client


def connect(scheduler: str) -> Client:
    """`scheduler` is an address, or the file that a scheduler wrote."""
    is_file = Path(scheduler).is_file()
    try:
        return Client(**{"scheduler_file" if is_file else "address": scheduler}, timeout=10)
    except (OSError, ValueError, RuntimeError) as error:
        raise DcclError(f"No Dask scheduler answers at {scheduler}: {error}") from error


@contextmanager
def local_cluster(workers: int | None, device: str) -> Iterator[SpecCluster]:
    """A worker a GPU where there are GPUs. Whoever reaches a scheduler can run code on it, so
    this one listens on loopback alone, and only to holders of its TLS credentials."""
    gpus = _gpus(device)
    count = min(workers or len(gpus), len(gpus)) if gpus else workers or 1
    threads = str(max(1, torch.get_num_threads() // count))
    security = Security.temporary()
    # Without `dashboard_address`, Dask's HTTP servers listen on every interface.
    private = {
        "host": LOOPBACK,
        "protocol": "tls",
        "security": security,
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",
    }

    def worker(number: int) -> dict[str, Any]:
        environment = {"CUDA_VISIBLE_DEVICES": gpus[number]} if gpus else {}
        options = {"nthreads": 1, "memory_limit": 0, "env": environment}
        return {"cls": Nanny, "options": private | options | {"silence_logs": logging.ERROR}}

    before = dict(os.environ)
    shares = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
    try:
        with (
            dask.config.set({"distributed.nanny.pre-spawn-environ": shares}),
            SpecCluster(
                scheduler={"cls": Scheduler, "options": private | {"port": 0}},
                workers={number: worker(number) for number in range(count)},
                security=security,
                silence_logs=logging.ERROR,
            ) as cluster,
        ):
            yield cluster
    finally:
        # A nanny sets its worker's variables in this process too.
        os.environ.clear()
        os.environ.update(before)


def _gpus(device: str) -> list[str]:
    """The GPUs to use, as CUDA_VISIBLE_DEVICES names them."""
    if device == "cpu":
        return []
    numbers = [str(number) for number in range(torch.cuda.device_count())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[: len(numbers)] if visible else numbers
    _, _, chosen = device.partition(":")
    return [names[int(chosen)]] if chosen else names
