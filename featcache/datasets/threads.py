"""Work on every row of a dataset in threads, with progress and in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

from featcache import progress
from featcache.device.prefetch import loader_threads, prefetched

Result = TypeVar("Result")

_ROWS_A_TASK = 64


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
