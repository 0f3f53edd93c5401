"""Counts and lists as they appear in messages."""

from collections.abc import Collection
from itertools import islice

from featcache.errors import one_line


def some(names: Collection[str], limit: int = 8) -> str:
    shown = ", ".join(map(one_line, islice(names, limit)))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    cell = one_line(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
