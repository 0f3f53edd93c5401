"""Progress of long jobs, for whoever wants to draw it. Notes and warnings go through `logging`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta

from rich.filesize import decimal

from featcache.errors import one_line

Advance = Callable[[int], None]
Display = Callable[[str, int | None, str], AbstractContextManager[Advance]]

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15
_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(description: str, total: int | None, unit: str) -> AbstractContextManager[Advance]:
    """Announce a job of `total` units; call the yielded function with the units just done."""
    display = _display.get()
    return display(one_line(description), total, unit) if display else nullcontext(lambda _: None)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def logged(description: str, total: int | None, unit: str) -> Iterator[Advance]:
    """A display for a pipe or a job's log: a line now and then."""
    tally, last_line = Tally(total, unit), time.monotonic()

    def advance(units: int) -> None:
        nonlocal last_line
        status = tally.after(units)
        if tally.done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info(f"{description}: {status}")

    yield advance


class Tally:
    def __init__(self, total: int | None, unit: str) -> None:
        self.done, self._total, self._unit, self._started = 0, total, unit, time.monotonic()

    def after(self, units: int) -> str:
        """How far the job is with these done too, how fast it goes, and how long is left."""
        self.done += units
        return _status(self.done, self._total, self._unit, time.monotonic() - self._started)


def _status(done: int, total: int | None, unit: str, seconds: float) -> str:
    rate = done / max(seconds, 1e-6)
    if unit == "bytes":
        amount = decimal(done) if total is None else f"{decimal(done)} of {decimal(total)}"
        speed = decimal(round(rate))
    else:
        amount = f"{done:,} {unit}" if total is None else f"{done:,}/{total:,} {unit}"
        speed = f"{rate:,.{0 if rate >= 100 else 1 if rate >= 10 else 2}f}"
    if total is None or not done:
        return f"{amount}, {speed}/s"
    left = str(timedelta(seconds=round((total - done) / rate))).removeprefix("0:")
    return f"{amount}, {speed}/s, {left} left"
