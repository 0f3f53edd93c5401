"""Work done ahead of its use, in threads: tensorstore does not survive a fork."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from featcache import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST_THREADS, _MOST_THREADS = 4, 32
_ROWS_A_TASK = 64


def loader_threads() -> int:
    """One for each core that this process may use. A few even on one core, as disks are slow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (share := os.environ.get("OMP_NUM_THREADS", "")).isdigit():  # our workers are given one
        cores = int(share)
    return max(_FEWEST_THREADS, min(cores or 1, _MOST_THREADS))


def prefetched(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`map(work, items)`, in order, with at most one result more than `threads` held ahead."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="prefetch")
    ahead: deque[Future[Result]] = deque()
    try:
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_rows(
    work: Callable[[int], Result], rows: Sequence[int], description: str
) -> Iterator[tuple[int, Result]]:
    """Yield each row with its result, in order."""
    if not rows:
        return

    def task(start: int) -> list[tuple[int, Result]]:
        return [(row, work(row)) for row in rows[start : start + _ROWS_A_TASK]]

    ahead = prefetched(task, range(0, len(rows), _ROWS_A_TASK), loader_threads())
    with progress.track(description, len(rows), "images") as advance, closing(ahead):
        for results in ahead:
            advance(len(results))
            yield from results
