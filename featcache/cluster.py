"""Dask clusters: one of our own on this machine, or someone's that is already running."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, Worker

from featcache.credentials import Contact, Credentials, service_file
from featcache.device.allocator import keep_freed_memory
from featcache.errors import DcclError

Variables = dict[str, str]

LOOPBACK = "127.0.0.1"

_CONNECT_SECONDS = 10
_TUNING = {
    # Dask's HTTP pages ask for no credentials, so none are served.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Tasks are long: none should wait behind another, nor be given up when a few workers die.
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.scheduler.allowed-failures": 10,
    # Dask would give up for good a worker that took over 15 s to start again.
    "distributed.deploy.lost-worker-timeout": "1 day",
    # What Dask spends on watching itself is taken from the tasks.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


class ClusterError(DcclError):
    """A cluster cannot be started or reached."""


@contextmanager
def cluster_client(
    scheduler: str | None, workers: int | None, device: str, threads: int = 1
) -> Iterator[Client]:
    """A client of the scheduler given, or else of a local cluster that ends with the block."""
    if scheduler:
        with connect(scheduler) as client:
            yield client
    else:
        # Tasks that name their GPU by number must see the GPUs as this process does.
        devices = [{}] if ":" in device else confinements(device)
        with (
            local_cluster(workers, devices, threads=threads) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client


def connect(scheduler: str) -> Client:
    """`scheduler` is an address, or the file that a scheduler or `dccl serve` wrote."""
    address, credentials = _contact(scheduler)
    security = _security(credentials) if credentials else Security()
    if address.startswith("tls://") and not security.get_tls_config_for_role("client")["cert"]:
        raise ClusterError(
            f"{address} admits only clients with its credentials, and there are none for it here. "
            "Give --scheduler the file that `dccl serve` named; only its owner can read it."
        )
    try:
        return Client(address, security=security, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ClusterError(
            f"No Dask scheduler admitted this client at {address} ({error}). Check that it is "
            "running. A `dccl serve` refuses clients without its credentials: give --scheduler "
            "the file that it named."
        ) from error


@contextmanager
def local_cluster(
    workers: int | None,
    devices: list[Variables],
    *,
    credentials: Credentials | None = None,
    host: str = LOOPBACK,
    port: int = 0,
    threads: int = 1,
) -> Iterator[SpecCluster]:
    """A worker a device unless `workers` says otherwise. Whoever reaches a scheduler can run code
    on it, so this one admits only holders of its credentials."""
    count = workers or len(devices)
    security = _security(credentials or Credentials.new())
    private = {
        "host": host,
        "protocol": "tls",
        "security": security,
        "dashboard": False,
        # Without this, Dask's HTTP servers listen on every interface.
        "dashboard_address": f"{LOOPBACK}:0",
    }

    def worker(number: int) -> dict[str, Any]:
        options = {
            "worker_class": _ShelteredWorker,
            "nthreads": threads,
            "memory_limit": 0,
            "env": devices[number % len(devices)],
            "silence_logs": logging.CRITICAL,
        }
        return {"cls": Nanny, "options": private | options}

    with (
        _sharing_cores(count),
        dask.config.set(_TUNING),
        SpecCluster(
            scheduler={"cls": Scheduler, "options": private | {"port": port}},
            workers={number: worker(number) for number in range(count)},
            security=security,
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


def confinements(device: str) -> list[Variables]:
    """For each device that `device` stands for, the variables that confine a worker to it."""
    if device == "cpu":
        return [{"CUDA_VISIBLE_DEVICES": ""}]
    import torch  # slow to import, and the workers import this module

    from featcache.device.runtime import Runtime

    runtime = Runtime.choose(device, "fp32")
    if not runtime.is_cuda:
        return [{}]
    numbers = [runtime.device.index] if ":" in device else range(torch.cuda.device_count())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[number] if visible else str(number) for number in numbers]
    return [{"CUDA_VISIBLE_DEVICES": name} for name in names]


class _ShelteredWorker(Worker):
    """Ctrl-C reaches every process of a terminal. The one that owns the cluster answers it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        keep_freed_memory()
        super().__init__(*arguments, **options)


@contextmanager
def _sharing_cores(workers: int) -> Iterator[None]:
    """Divide the cores among the workers, unless the user's own variables say how."""
    share = max(1, CPU_COUNT // workers)
    threads = os.environ.get("OMP_NUM_THREADS", str(share))
    variables = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": 1}
    unset = [name for name in [*variables, "PYTHONHASHSEED"] if name not in os.environ]
    try:
        with dask.config.set({"distributed.nanny.pre-spawn-environ": variables}):
            yield
    finally:
        # A nanny sets its worker's variables in this process too.
        for name in unset:
            os.environ.pop(name, None)


def _contact(scheduler: str) -> Contact:
    path = Path(scheduler).expanduser()
    if "://" not in scheduler and (path.exists() or ":" not in scheduler):
        return Contact.read(path)
    if service_file().is_file():
        own = Contact.read(service_file())
        if _place(own.address) == _place(scheduler):
            return own
    return Contact(scheduler, None)


def _place(address: str) -> str:
    return address.rpartition("://")[2].replace("localhost", LOOPBACK)


def _security(credentials: Credentials) -> Security:
    parts = {"cert": credentials.certificate, "key": credentials.key}
    roles = ("client", "scheduler", "worker")
    return Security(
        require_encryption=True,
        tls_ca_file=credentials.certificate,
        **{f"tls_{role}_{part}": text for role in roles for part, text in parts.items()},
    )
