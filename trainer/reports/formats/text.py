"""Aligned plain text, for a terminal, a pipe or a file."""

import textwrap
from collections.abc import Callable

from rich.cells import cell_len, set_cell_size

from trainer.reports.report import Report
from trainer.reports.sheet import Sheet, left_out, sheets_of

_PROSE_WIDTH = 80


def render(report: Report) -> str:
    blocks = [block for sheet in sheets_of(report) for block in _blocks(sheet)]
    blocks += [_listed(title, items) for title, items in left_out(report).items()]
    return "\n\n".join(blocks) + "\n"


def aligned(rows: list[list[str]]) -> list[list[str]]:
    """Cells padded to their column. Set left, means line up whatever follows them."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [[set_cell_size(*pair) for pair in zip(row, widths, strict=True)] for row in rows]


def marked_up(sheet: Sheet, escaped: Callable[[str], str], bold: str) -> list[list[str]]:
    """The aligned grid, with each best figure put into the format string `bold`."""
    grid = [list(map(escaped, row)) for row in sheet.grid]
    for row, line in zip(grid[1:], sheet.lines, strict=True):
        for place in line.best:
            figure, space, rest = row[1 + place].partition(" ")
            row[1 + place] = bold.format(figure) + space + rest
    return aligned(grid)


def _blocks(sheet: Sheet) -> list[str]:
    header, *body = ("  ".join(row).rstrip() for row in aligned(sheet.grid))
    return [
        f"{sheet.title}\n{_wrapped(sheet.caption)}",
        "\n".join([header, "-" * max(map(cell_len, [header, *body])), *body]),
        *map(_wrapped, sheet.notes),
        *([_listed("Missing", sheet.missing)] if sheet.missing else []),
    ]


def _wrapped(prose: str) -> str:
    return textwrap.fill(prose, _PROSE_WIDTH, break_long_words=False, break_on_hyphens=False)


def _listed(title: str, items: list[str]) -> str:
    return "\n  ".join([f"{title}:", *items])
