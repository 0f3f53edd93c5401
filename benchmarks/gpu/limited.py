"""A command that ends in time, with every process that it started."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

OUT_OF_TIME = os.EX_TEMPFAIL  # the exit code of a command that stopped by itself, to be resumed


def run_limited(
    command: Sequence[str], environment: Mapping[str, str], seconds: float | None, log: Path
) -> str:
    """Its outcome. What it prints goes to the screen and to the log."""
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as process:
        copying = threading.Thread(target=_copy, args=(process.stdout, log))
        copying.start()
        try:
            return {0: "done", OUT_OF_TIME: "out of time"}.get(process.wait(seconds), "failed")
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            copying.join()


def _copy(lines: IO[str], log: Path) -> None:
    with log.open("a", buffering=1) as file:
        for line in lines:
            file.write(line)
            sys.stdout.write(line)
            sys.stdout.flush()
