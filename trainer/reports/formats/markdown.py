"""GitHub's Markdown."""

import re

from trainer.reports.formats.text import marked_up
from trainer.reports.report import Report
from trainer.reports.sheet import Sheet, left_out, sheets_of

# An underscore inside a word is no emphasis, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_LIST_MARKER = re.compile(r"^ *(\d*)([-+.)])")


def render(report: Report) -> str:
    blocks = [block for sheet in sheets_of(report) for block in _blocks(sheet)]
    for title, items in left_out(report).items():
        blocks += [f"## {title}", _listed(items)]
    return "\n\n".join(blocks) + "\n"


def _blocks(sheet: Sheet) -> list[str]:
    header, *body = marked_up(sheet, _escaped, "**{}**")
    rule = ["-" * len(title) for title in header]
    return [
        f"## {_escaped(sheet.title)}",
        _escaped(sheet.caption + sheet.of_bold),
        "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body]),
        *map(_paragraph, sheet.notes),
        *(["Missing:", _listed(sheet.missing)] if sheet.missing else []),
    ]


def _listed(items: list[str]) -> str:
    return "\n".join(f"- {_paragraph(item)}" for item in items)


def _paragraph(text: str) -> str:
    return _LIST_MARKER.sub(r"\1\\\2", _escaped(text))


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)
