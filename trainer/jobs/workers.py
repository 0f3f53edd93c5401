"""Whether a cluster's workers can train, and the number format of their devices.

That format is part of a run's name, so it is settled before the run is queued, and the machine that
submits may have no GPU.
"""

import asyncio
import functools
import logging
import subprocess
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from featcache.errors import DcclError

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)


def probe(device: str, client: "Client | None") -> Callable[[], str]:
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
