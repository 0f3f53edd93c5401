"""The workers that a command uses: which, whether they can train, and in what precision.

The precision is part of a run's name, so it is settled before the run is queued, and the machine
that submits may have no GPU.
"""

import asyncio
import functools
import logging
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from featcache.credentials import service_file
from featcache.errors import DcclError, SettingsError

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """Where a command's jobs run, and whether it waits for them."""

    scheduler: str | None = None
    workers: int | None = None
    detach: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.workers and (self.scheduler or self.detach):
            raise SettingsError(
                "--workers starts a cluster for this command alone, and "
                f"{'--scheduler' if self.scheduler else '--detach'} uses one that is running. "
                "Give one."
            )
        if self.detach and not self.scheduler and not service_file().is_file():
            raise SettingsError(
                "--detach needs a cluster that outlives this command. Start `dccl serve`, or name "
                "one with --scheduler."
            )

    @property
    def running_scheduler(self) -> str | None:
        """`--detach` alone means this user's service."""
        return self.scheduler or (str(service_file()) if self.detach else None)


def check_devices(device: str, client: "Client | None") -> Callable[[], str]:
    """Check the workers, or with no client this machine. The function that it gives says what
    `--precision auto` means there: asking a worker takes seconds, and many sweeps need not."""
    if client:
        _check_workers(client)
    native = functools.cache(lambda: _on_a_worker(device, client) if client else _here(device))
    if device not in ("auto", "cpu"):
        native()  # refuses a device that is not there
    return native


def _check_workers(client: "Client") -> None:
    if max(client.nthreads().values(), default=1) > 1:
        log.warning("A worker runs a job on each of its threads. Start it with --nthreads 1.")
    try:
        client.run(_is_installed)
    except ImportError as error:
        raise DcclError(f"Install dccl for the cluster's workers too: {error}") from error


def _is_installed() -> None:
    """A worker must import this module to call it."""


def _here(device: str) -> str:
    from featcache.device.runtime import Runtime

    return Runtime.choose(device).precision


def _on_a_worker(device: str, client: "Client") -> str:
    workers = client.nthreads()
    if not workers:
        precision = _here("auto")
        log.warning(
            f"The cluster has no worker yet, so --precision auto means this machine's {precision}."
        )
        return precision
    (answer,) = client.run(_ask_in_a_process, device, workers=[min(workers)]).values()
    if answer.returncode:
        raise DcclError(f"A worker of the cluster cannot train: {answer.stderr.strip()}")
    return str(answer.stdout.strip())


async def _ask_in_a_process(device: str) -> subprocess.CompletedProcess[str]:
    """So that the worker itself never holds torch, or memory on its GPU."""
    command = [sys.executable, "-P", "-m", "trainer.jobs.workers", device]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)


if __name__ == "__main__":
    try:
        print(_here(sys.argv[1]))
    except DcclError as error:
        sys.exit(str(error))
