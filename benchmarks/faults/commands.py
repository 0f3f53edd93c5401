"""The real command, run in this process, or in a fork of it that is to be killed."""

import gc
import io
import itertools
import multiprocessing
import os
import re
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cli.main import main

PATIENCE_SECONDS = 120

_CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.chmod")
_COMPLAINT = re.compile(
    "damaged|is missing|no finished run|not finished|is unfinished|Upgrade dccl"
)


@dataclass(frozen=True)
class CommandResult:
    code: int | None  # None after a traceback
    out: str
    err: str

    def complains_of(self, path: Path) -> bool:
        return complains_of(path, self.out + self.err)


def complains_of(path: Path, text: str) -> bool:
    """Whether a line names the file or its folder, and says that something is amiss."""
    names = (path.name, path.parent.name)
    lines = filter(_COMPLAINT.search, text.splitlines())
    return any(name in line for line in lines for name in names)


def dccl(*words: object) -> CommandResult:
    code = None
    with redirect_stdout(_screen()) as out, redirect_stderr(_screen()) as err:
        try:
            main([*map(str, words)])
        except SystemExit as exit_:
            code = exit_.code or 0
        except Exception:
            traceback.print_exc()
    return CommandResult(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def succeeding(*words: object) -> CommandResult:
    answer = dccl(*words)
    if answer.code != 0:
        raise RuntimeError(f"With no fault, dccl {words[0]} failed: {answer.err}")
    return answer


def forked(words: Sequence[object], first: Callable[[], None]) -> int:
    """The exit code, which is negative for a signal."""

    def run() -> None:
        gc.freeze()  # a collection would copy every page that the fork shares
        first()
        os._exit(int(dccl(*words).code != 0))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(PATIENCE_SECONDS)
    if process.exitcode is None:
        process.kill()
        raise TimeoutError(f"dccl {words[0]} hangs")
    return process.exitcode


def count_changes(words: Sequence[object]) -> int:
    """How often the command creates, renames or removes something."""
    count = multiprocessing.get_context("fork").RawValue("i")
    forked(words, lambda: on_each_change(lambda *_: setattr(count, "value", count.value + 1)))
    return count.value


def die_at_change(number: int) -> None:
    """SIGKILL. A random time would seldom fall among the writes, where it matters."""
    changes = itertools.count()
    on_each_change(lambda *_: next(changes) == number and signal.raise_signal(signal.SIGKILL))


def die_at_byte(number: int) -> None:
    """The kernel kills this process in the middle of the first file that grows past that."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (number, number))


def on_each_change(act: Callable[[str, tuple[Any, ...]], object]) -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGES or (event == "open" and arguments[2] & os.O_CREAT):
            act(event, arguments)

    sys.addaudithook(hook)


def _screen() -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
