"""The real command in processes of its own, forked from a server that has imported torch once."""

import ctypes
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from cli.main import main
from tests.conftest import Outcome, as_flags

PATIENCE = 300  # seconds
# Each process would otherwise import these for itself. A name that is absent is passed over.
_PRELOADED = ["cli.main", "featcache.cache.build.builder", "featcache.cache.build.dispatcher"]
_PRELOADED += ["trainer.engine.run", "torch._dynamo", "pytest", "hypothesis"]
_PRELOADED += [
    "torch.utils.tensorboard",
    "tensorboard.compat.tensorflow_stub",
    "pydantic.type_adapter",
]


def warm_forkserver():
    multiprocessing.set_forkserver_preload(_PRELOADED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # as in this process, so that both round alike
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


class Started:
    """`first` runs in the new process before the command does."""

    def __init__(self, *words, first=None, **flags):
        self._logs = Path(tempfile.mkdtemp(dir="."))
        arguments = [*map(str, words), *as_flags(flags)]
        self._process = warm_forkserver().Process(target=_run, args=(arguments, self._logs, first))
        self._process.start()

    def has_said(self, text):
        return (self._logs / "err").exists() and text in (self._logs / "err").read_text()

    def end(self):
        self._process.join(PATIENCE)
        self._process.kill()
        self._process.join()
        out, err = ((self._logs / name).read_text() for name in ("out", "err"))
        return Outcome(self._process.exitcode, out, err)


def _run(arguments, logs, first):
    gc.freeze()  # a collection would copy every page that the fork shares
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if first:
        first()
    main(arguments)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def signal_self_at_shard(count, number):
    """Send this process a signal when its `count`th zarr shard is written but not yet renamed."""
    seen = []

    def hook(event, arguments):
        if event == "os.rename" and Path(arguments[1]).name.startswith("c."):
            seen.append(arguments[1])
            if len(seen) == count:
                signal.raise_signal(number)

    sys.addaudithook(hook)


def limit_file_size(size):
    """A longer write then fails in the kernel, as one does on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def obey_permissions():
    """Root gives up its capabilities, by which it could write into a read-only folder."""
    if os.geteuid() == 0:
        header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, nothing) == 0
