"""What every command shares on screen: results on standard output, the rest on standard error."""

import json
import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Annotated

import typer
from rich import box, progress
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from featcache.progress import Advance

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]

results = Console(highlight=False, markup=False, emoji=False)
messages = Console(stderr=True, highlight=False, markup=False, emoji=False)

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LOG_LINES = 15
_BETWEEN_CELLS = 3


def plain(value: object, style: str = "") -> Text:
    """Users' text as text: no markup, and control characters spelt out."""
    return Text(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value)), style)


def say(value: object, style: str = "") -> None:
    results.print(plain(value, style), soft_wrap=True)


def tell(value: object, style: str = "") -> None:
    messages.print(plain(value, style), soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1
) -> None:
    """The first `text_columns` columns are set left, and the figures after them right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_header=any(header))
    for number, title in enumerate(header):
        is_text = number < text_columns
        table.add_column(plain(title), justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    # A pipe has no width to fold names at.
    console = results if results.is_terminal else Console(width=10_000)
    console.print(table)


def fits_on_a_line(cells: Sequence[str]) -> bool:
    """Whether `print_table` can set these side by side without folding one."""
    width = sum(plain(cell).cell_len + _BETWEEN_CELLS for cell in cells)
    return not results.is_terminal or width <= results.width


class MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            tell(f"Warning: {record.getMessage()}", "yellow")
        else:
            tell(record.getMessage())


@contextmanager
def progress_bar(description: str, total: int | None, unit: str) -> Iterator[Advance]:
    """A live bar on a terminal; elsewhere, such as in a job's log, a line now and then."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=messages,
        disable=not messages.is_terminal,
        speed_estimate_period=300,
    )
    task = bar.add_task(plain(description).plain, total=total, status="")
    started = logged = time.monotonic()
    done = 0

    def advance(units: int) -> None:
        nonlocal done, logged
        done += units
        now = time.monotonic()
        status = _status(done, total, unit, now - started)
        bar.update(task, completed=done, status=status)
        if bar.disable and (done == total or now - logged > _SECONDS_BETWEEN_LOG_LINES):
            logged = now
            tell(f"{description}: {status}")

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance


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
