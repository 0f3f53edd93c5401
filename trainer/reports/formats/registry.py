"""Formats by name, or by a file's suffix."""

from collections.abc import Callable
from pathlib import Path

from featcache.errors import SettingsError
from featcache.settings import nearest
from trainer.reports.formats import csv, html, json, latex, markdown, text
from trainer.reports.report import Report

Render = Callable[[Report], str]

FORMATS: dict[str, Render] = {
    "table": text.render,
    "markdown": markdown.render,
    "csv": csv.render,
    "latex": latex.render,
    "html": html.render,
    "json": json.render,
}
_SUFFIXES = {".md": "markdown", ".csv": "csv", ".tex": "latex", ".html": "html", ".json": "json"}


def choose_format(asked: str | None, out: Path | None) -> str:
    if asked is None:
        return _SUFFIXES.get(out.suffix.lower(), "table") if out else "table"
    if asked.lower() not in FORMATS:
        raise SettingsError(
            f"--format must be one of {', '.join(FORMATS)}, not {asked!r}.{nearest(asked, FORMATS)}"
        )
    return asked.lower()
