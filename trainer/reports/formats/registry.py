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
_NAMES = (*FORMATS, "pdf")
_SUFFIXES = {".md": "markdown", ".tex": "latex"} | {
    f".{name}": name for name in ("csv", "html", "json", "pdf")
}


def choose_format(asked: str | None, out: Path | None) -> str:
    if asked is None:
        return _SUFFIXES.get(out.suffix.lower(), "table") if out else "table"
    if asked.lower() not in _NAMES:
        raise SettingsError(
            f"--format must be one of {', '.join(_NAMES)}, not {asked!r}.{nearest(asked, _NAMES)}"
        )
    if asked.lower() == "pdf" and not out:
        raise SettingsError("A PDF needs a file. Add --out curves.pdf.")
    return asked.lower()


def rendered(report: Report, name: str) -> bytes:
    if name != "pdf":
        return FORMATS[name](report).encode()
    from trainer.reports.formats import pdf  # matplotlib is slow to import

    return pdf.render(report)
