"""Progress of long jobs, for whoever wants to draw it. Notes and warnings go through `logging`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int | None, str], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(description: str, total: int | None, unit: str) -> AbstractContextManager[Advance]:
    """Announce a job of `total` units; call the yielded function with the units just done."""
    display = _display.get()
    return display(description, total, unit) if display else nullcontext(lambda _: None)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
