"""What every command shares on screen: results on standard output, the rest on standard error."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from typing import Annotated

import typer
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from featcache.errors import one_line
from featcache.progress import Advance, Tally

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]

results = Console(highlight=False, markup=False, emoji=False)
messages = Console(stderr=True, highlight=False, markup=False, emoji=False)

_BETWEEN_CELLS = 3


def plain(value: object, style: str = "") -> Text:
    """Users' text as text: no markup, and control characters spelt out."""
    return Text("\n".join(map(one_line, str(value).split("\n"))), style)


def _cell(value: object) -> Text:
    return Text(one_line(value))


def say(value: object, style: str = "") -> None:
    results.print(plain(value, style), soft_wrap=True)


def tell(value: object, style: str = "") -> None:
    messages.print(plain(value, style), soft_wrap=True)


def prints_aside() -> AbstractContextManager[object]:
    """Within this, what a user's method prints goes with the messages, and spoils no result."""
    return redirect_stdout(sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1
) -> None:
    """The first `text_columns` columns are set left, and the figures after them right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_header=any(header))
    for number, title in enumerate(header):
        is_text = number < text_columns
        table.add_column(_cell(title), justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    # A pipe has no width to fold names at.
    console = results if results.is_terminal else Console(width=10_000)
    console.print(table)


def fits_on_a_line(cells: Sequence[str]) -> bool:
    """Whether `print_table` can set these side by side without folding one."""
    width = sum(_cell(cell).cell_len + _BETWEEN_CELLS for cell in cells)
    return not results.is_terminal or width <= results.width


class MessageHandler(logging.Handler):
    """Shows a command's notes, and each of its warnings once, however many runs raise it."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        with suppress(OSError):  # a log on a full disk is no reason to stop the work
            if record.levelno < logging.WARNING:
                tell(message)
            elif message not in self._warned:
                self._warned.add(message)
                tell(f"Warning: {message}", "yellow")


@contextmanager
def progress_bar(description: str, total: int | None, unit: str) -> Iterator[Advance]:
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=messages,
    )
    task, tally = bar.add_task(description, total=total, status=""), Tally(total, unit)
    with bar:
        yield lambda units: bar.update(task, advance=units, status=tally.after(units))
