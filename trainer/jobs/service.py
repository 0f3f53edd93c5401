"""The training service: a scheduler and a worker a device, kept running until a signal."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distributed import Client, fire_and_forget

from featcache.cluster import ClusterError, confinements, local_cluster
from featcache.credentials import Contact, Credentials, service_file
from featcache.errors import SettingsError
from featcache.locks import locked
from trainer.engine.signals import deferred_signals
from trainer.jobs.backlog import METADATA_KEY, Backlog
from trainer.jobs.submission import enqueue, warn_of_trouble

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.3
_SAVING_SECONDS = 120


@dataclass(frozen=True)
class Service:
    address: str
    scheduler_file: Path
    workers: int
    resumed_jobs: int
    pid: int


def serve(
    announce: Callable[[Service], None],
    *,
    folder: Path | None,
    host: str,
    port: int | None,
    workers: int | None,
    device: str,
) -> None:
    """Run until Ctrl-C or SIGTERM. The credentials, the port and the unfinished jobs are those
    of the last service in `folder`."""
    file = service_file(folder)
    backlog = Backlog(file.parent)
    backlog.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    second = ClusterError(
        f"A service is already running in {backlog.folder}. Submit to it, or give a second one a "
        "folder of its own with --dir."
    )
    with locked(backlog.folder, second), deferred_signals() as stop:
        before = _last_contact(file)
        credentials = (before and before.credentials) or Credentials.new()
        port = _port(host, port, before)
        with (
            local_cluster(
                workers, confinements(device), credentials=credentials, host=host, port=port
            ) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            client.set_metadata(METADATA_KEY, str(backlog.folder))
            warn_of_trouble(client)
            address = cluster.scheduler_address
            contact = Contact(address, credentials)
            if contact != before:  # the disk may be full
                contact.write(file)
            resumed = enqueue(client, backlog.unfinished())
            fire_and_forget(list(resumed.values()))
            announce(Service(address, file, len(cluster.workers), len(resumed), os.getpid()))
            while not stop.signal_number:
                time.sleep(_POLL_SECONDS)
            log.info("Stopping. Running jobs save their state, and resume at the next start.")
        _wait_for_checkpoints(backlog)


def _last_contact(file: Path) -> Contact | None:
    if not file.exists():
        return None
    with suppress(SettingsError):
        before = Contact.read(file)
        port, credentials = before.address.rpartition(":")[2], before.credentials
        if port.isdecimal() and int(port) < 2**16 and credentials and credentials.are_intact():
            return before
    log.warning(f"{file} is damaged, so there are new credentials. Replace any copies of it.")
    return None


def _port(host: str, asked: int | None, before: Contact | None) -> int:
    """The port asked for; else the last one if it is free, so that the address stays; else any."""
    last = int(before.address.rpartition(":")[2]) if before else 0
    for port in [last, 0] if asked is None else [asked]:
        try:
            with socket.create_server((host, port)):
                return port
        except OSError as error:
            refusal = error
    raise ClusterError(
        f"The service cannot listen on {host}:{port}: {refusal.strerror}. Change --host or --port."
    )


def _wait_for_checkpoints(backlog: Backlog) -> None:
    """A job's process outlives its worker by the time that it takes to save."""
    deadline = time.monotonic() + _SAVING_SECONDS
    for job in backlog.jobs():
        while job.is_running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
