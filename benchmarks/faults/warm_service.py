"""The real `dccl serve`, but that its workers and jobs are forks, which need import nothing."""

import gc
import json
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import IO, Self, TypeVar

import dask
import psutil

from benchmarks.faults.commands import PATIENCE_SECONDS
from cli.main import main
from trainer.jobs import process, service, supervisor  # noqa: F401, imported once for all forks
from trainer.jobs.job import Job

Value = TypeVar("Value")


class WarmService:
    """For a `with` block, at whose end it gets SIGTERM. Its output goes to the folder `logs`."""

    def __init__(self, context: BaseContext, folder: Path, logs: Path) -> None:
        logs.mkdir(exist_ok=True)
        self._out, self._err = logs / "out", logs / "err"
        for file in (self._out, self._err):
            file.write_text("")
        self.process = context.Process(target=_serve, args=(folder, self._out, self._err))

    def __enter__(self) -> Self:
        self.process.start()
        until(lambda: self._out.read_text().endswith("}\n") or not self.process.is_alive())
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.join(PATIENCE_SECONDS)
        self.kill()

    @property
    def announcement(self) -> dict[str, object]:
        return json.loads(self._out.read_text())

    @property
    def messages(self) -> str:
        return self._err.read_text()

    def jobs(self) -> list[psutil.Process]:
        """The processes that have a session of their own."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(child.pid) == child.pid and is_alive(child):
                    found.append(child)
        return found

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The scheduler, and what starts a dead worker again."""
        scheduler = psutil.Process(self.process.pid)
        scheduler.suspend()
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                scheduler.resume()

    def kill(self) -> None:
        """The scheduler and the workers."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def until(condition: Callable[[], Value], seconds: float = PATIENCE_SECONDS) -> Value:
    """The condition's value, which is false if the time ran out."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


def _serve(folder: Path, out: Path, err: Path) -> None:
    gc.freeze()
    os.setpgid(0, 0)
    _write_to(*(os.open(file, os.O_WRONLY | os.O_APPEND) for file in (out, err)))
    dask.config.set(
        {
            "distributed.worker.multiprocessing-method": "fork",
            # By this measure, any worker is as slow to start again as one on a busy machine.
            "distributed.deploy.lost-worker-timeout": "1ms",
        }
    )
    supervisor.start_process = _ForkedJob
    main(["serve", "--json", "--device", "cpu", "--dir", str(folder)])


class _ForkedJob:
    """As much of `subprocess.Popen` as the supervisor uses."""

    def __init__(self, job: Job, log: IO[str]) -> None:
        self.returncode: int | None = None
        from_worker, self._to_job = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            self._work(job, log, from_worker)
        os.close(from_worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._to_job)
        self.wait(PATIENCE_SECONDS)

    def poll(self) -> int | None:
        if self.returncode is None:
            ended, status = os.waitpid(self._pid, os.WNOHANG)
            if ended:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout: float) -> None:
        until(lambda: self.poll() is not None, timeout)

    def _work(self, job: Job, log: IO[str], from_worker: int) -> None:
        code = 1
        try:
            os.setsid()
            os.close(self._to_job)
            sys.stdin = os.fdopen(from_worker)
            _write_to(log.fileno(), log.fileno())
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for name in ("", "featcache", "trainer"):
                logging.getLogger(name).handlers.clear()
            code = process.main(job)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def _write_to(out: int, err: int) -> None:
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, closefd=False) for fd in (out, err))
