"""A line for each figure, so that all tables fit under one header."""

import csv
import io
import logging
from collections.abc import Iterator

from featcache.text import inert, percent
from trainer.reports.labels import in_sentences
from trainer.reports.report import Report
from trainer.reports.sheet import difference_note, left_out, published_note, skipped_note
from trainer.reports.table import (
    MEAN,
    SEEN_NOTE,
    Column,
    Estimate,
    PublishedRow,
    ReportRow,
    ReportTable,
    ScoreKind,
)

log = logging.getLogger(__name__)

_HEADER = (
    *("dataset", "protocol", "method", "column", "source"),
    *("percent", "standard_error", "seeds", "note", "settings"),
)
_OF_A_DIFFERENCE = ("difference", "interval_low", "interval_high", "p_value")


def render(report: Report) -> str:
    file = io.StringIO()
    tables, header = (*report.tables, *report.overviews), list(_HEADER)
    header += ["metric"] if any(table.shown for table in tables) else []
    header += ["against", *_OF_A_DIFFERENCE] if any(table.against for table in tables) else []
    writer = csv.DictWriter(file, header, lineterminator="\n")
    writer.writeheader()
    for table in tables:
        for line in _lines(table):
            # A negative figure is no formula.
            texts = {name: inert(line[name]) for name in line if name not in _OF_A_DIFFERENCE}
            writer.writerow(line | texts)
    for title, items in left_out(report).items():
        for item in items:
            log.warning(f"{title}: {item}")
    return file.getvalue()


def _lines(table: ReportTable) -> Iterator[dict[str, str]]:
    columns = [MEAN] if table.is_overview else table.columns  # the others have their lines
    split = f" ({table.test_domains[0]})" if table.is_one_split else ""
    rows: list[ReportRow | PublishedRow] = [*table.rows, *table.quoted]
    for row in rows:
        for column in columns:
            place = {
                "dataset": table.dataset,
                "protocol": table.protocol + split,
                "method": row.label,
                "column": column.title,
            }
            place |= {"metric": table.shown.name} if table.shown else {}
            if isinstance(row, ReportRow):
                for kind, cells in row.figures.items():
                    line = _measured(row, column, cells.get(column))
                    if column == table.summary and kind is not ScoreKind.VALIDATION:
                        line |= _compared(row, table, line["note"])
                    yield place | line | {"source": kind, "settings": in_sentences(table.shared)}
            if column in row.published:
                figure = f"{row.published[column]:.1f}"
                yield place | {
                    "source": "published",
                    "percent": figure,
                    "note": published_note(row),
                }


def _compared(row: ReportRow, table: ReportTable, note: str) -> dict[str, str]:
    """What the line of a row's summary adds."""
    unswept = f"not swept: {', '.join(table.unswept)}" if table.unswept else ""
    line = {"note": "; ".join(filter(None, [note, unswept, difference_note(row, table)]))}
    difference = row.difference
    if table.against and difference:
        line |= {"against": table.against, "difference": percent(difference.mean)}
        if difference.interval:
            line["interval_low"], line["interval_high"] = map(percent, difference.interval)
            line["p_value"] = f"{difference.p_value:.3g}"
    return line


def _measured(row: ReportRow, column: Column, estimate: Estimate | None) -> dict[str, str]:
    # A summary depends on every domain.
    notes = [
        f"{gap.test_domain} seed {gap.seed} {gap.state}"
        for gap in row.gaps
        if not column.is_domain or gap.test_domain == column.title
    ]
    notes += [
        f"{domain}: {point}"
        for domain, point in (row.chosen or {}).items()
        if not column.is_domain or domain == column.title
    ]
    if estimate:
        notes += [f"class {name}" for name in estimate.classes]
        notes += [SEEN_NOTE] if estimate.is_seen else []
    line = {"seeds": "0", "note": "; ".join(filter(None, [*notes, skipped_note(row)]))}
    if estimate:
        line |= {"percent": percent(estimate.mean), "seeds": str(len(estimate.by_seed))}
        if estimate.standard_error is not None:
            line["standard_error"] = percent(estimate.standard_error)
    return line
