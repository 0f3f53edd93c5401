"""The number format of a cluster's devices.

It is part of a run's name, so it is settled before the run is queued, and the machine that submits
may have no GPU.
"""

import asyncio
import logging
import subprocess
import sys
from typing import TYPE_CHECKING

from featcache.errors import DcclError

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)


def native_precision(device: str, client: "Client | None") -> str:
    """What `--precision auto` means on a worker, or with no client, here."""
    if client is None:
        from featcache.runtime import Runtime

        return Runtime.choose(device).precision
    threads = client.nthreads()
    if not threads:
        precision = native_precision("auto", None)
        log.warning(
            f"The cluster has no worker yet, so --precision auto means this machine's {precision}."
        )
        return precision
    if max(threads.values()) > 1:
        log.warning("A worker runs a job on each of its threads. Start it with --nthreads 1.")
    try:
        (answer,) = client.run(_ask_in_a_process, device, workers=[min(threads)]).values()
    except ImportError as error:
        raise DcclError(f"Install dccl for the cluster's workers too: {error}") from error
    if answer.returncode:
        raise DcclError(f"A worker of the cluster cannot train: {answer.stderr.strip()}")
    return str(answer.stdout.strip())


async def _ask_in_a_process(device: str) -> subprocess.CompletedProcess[str]:
    """So that the worker itself never holds torch, or memory on its GPU."""
    command = [sys.executable, "-P", "-m", "trainer.service.probing", device]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)


if __name__ == "__main__":
    try:
        print(native_precision(sys.argv[1], None))
    except DcclError as error:
        sys.exit(str(error))
