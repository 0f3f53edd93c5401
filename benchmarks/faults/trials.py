"""Runs trials in one warm process, which has a disk of its own and forks what is to be killed."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing.context import BaseContext
from pathlib import Path
from random import Random

import torch

from benchmarks.faults import outputs, runs, service
from benchmarks.faults.bench import Bench
from benchmarks.faults.disk import Disk
from benchmarks.faults.outcome import TrialResult

SUBJECTS = {
    "runs": (runs.try_fault, runs.FAULTS),
    "reports": (outputs.try_report, outputs.FAULTS),
    "exports": (outputs.try_export, outputs.FAULTS),
    "service": (service.try_fault, service.FAULTS),
}

_benches: list[Bench] = []


class NoDiskError(Exception):
    """The kernel lets this user mount nothing."""


@contextmanager
def trials(context: BaseContext, folder: Path) -> Iterator[Callable[..., TrialResult]]:
    """Yields `_try`. The context must not be "fork", which tensorstore does not survive."""
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(_set_up, folder).result()
        yield lambda *arguments: pool.submit(_try, *arguments).result()


def _set_up(folder: Path) -> None:
    disk = Disk(folder / "disk")
    disk.path.mkdir()
    try:
        disk.mount()
    except (OSError, AttributeError) as error:
        raise NoDiskError(f"Full disks need Linux, with user namespaces: {error}") from error
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # a fork has no other
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    logging.lastResort = logging.NullHandler()  # the warnings of a trial's own looking
    _benches.append(Bench(disk))


def _try(
    subject: str,
    fault: str,
    seed: int,
    planted: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> TrialResult:
    """`planted` puts a bug into the product, for a test of the benchmark's own checks."""
    try_fault, _ = SUBJECTS[subject]
    with planted():
        return try_fault(_benches[0], fault, Random(f"{subject}/{fault}/{seed}"))
