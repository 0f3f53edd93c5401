"""Counts and lists as they appear in messages, and names as they appear in a table's cells."""

import json
import re
from collections.abc import Collection, Sequence
from itertools import islice

from featcache.errors import one_line

# What a spreadsheet shows for a failed formula, also in its larger languages: #N/A, #NV, #¡REF!
_ERROR_VALUE = re.compile(
    r"#(N/A( N/A)?|NA|NV|N/[DB]|\u041d/\u0414|PUUTTUU|SAKNAS|I/T|GETTING_DATA)"
    r"|#[¡¿]?[^\W\d]{3,}(/0)?[!?]|Err:\d{3}|<NA>|\\N"
)
# How R, pandas, databases and people write a missing value. Each may also be a real name.
_MISSING_WORDS = frozenset({"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null"})


def some(names: Collection[str], limit: int = 8) -> str:
    shown = ", ".join(map(one_line, islice(names, limit)))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def joined(names: Sequence[str], among: Collection[str]) -> str:
    """Such as `a+b`. Where one `among` all the names holds a plus sign, it is `"a"+"b"`."""
    if len(names) > 1 and any("+" in name for name in among):
        names = [json.dumps(name, ensure_ascii=False) for name in names]
    return "+".join(names)


def is_error_value(cell: str) -> bool:
    return bool(_ERROR_VALUE.fullmatch(cell))


def is_missing_mark(cell: str) -> bool:
    return cell in _MISSING_WORDS or is_error_value(cell)


def inert(text: str) -> str:
    """As a cell that a spreadsheet neither runs as a formula nor takes for a missing value."""
    text = one_line(text)
    return f"'{text}" if _needs_apostrophe(text) else text


def cell_text(cell: str) -> str:
    """The inverse of `inert`."""
    return cell.removeprefix("'") if _needs_apostrophe(cell) else cell


def _needs_apostrophe(text: str) -> bool:
    """Its own apostrophes are looked past, so that `'-1` and `-1` stay two names."""
    text = text.lstrip("'").strip()
    return text.startswith(("=", "+", "-", "@")) or is_missing_mark(text)
