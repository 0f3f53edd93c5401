"""Work on every row of a dataset in threads, with progress and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from featcache import progress

Result = TypeVar("Result")

_ROWS_A_TASK = 64
_THREADS = min(os.cpu_count() or 1, 8)


def map_rows(
    work: Callable[[int], Result], rows: Sequence[int], description: str
) -> Iterator[tuple[int, Result]]:
    """Yield each row with its result, in order."""
    if not rows:
        return

    def task(start: int) -> list[tuple[int, Result]]:
        return [(row, work(row)) for row in rows[start : start + _ROWS_A_TASK]]

    starts = deque(range(0, len(rows), _ROWS_A_TASK))
    running: deque[Future[list[tuple[int, Result]]]] = deque()
    with (
        progress.track(description, len(rows), "images") as advance,
        ThreadPoolExecutor(_THREADS) as pool,
    ):
        while starts or running:
            while starts and len(running) < 2 * _THREADS:
                running.append(pool.submit(task, starts.popleft()))
            results = running.popleft().result()
            advance(len(results))
            yield from results
