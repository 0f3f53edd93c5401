"""The whole report, unrounded, with the runs behind each row. Scores are from 0 to 1."""

import dataclasses
import json

from trainer.reports.report import Report
from trainer.reports.sheet import difference_note, published_note
from trainer.reports.table import (
    Cells,
    Column,
    Estimate,
    PublishedRow,
    ReportRow,
    ReportTable,
    ScoreKind,
)
from trainer.runs.folder import Record
from trainer.runs.search import Pick


def render(report: Report) -> str:
    record = {
        "tables": [_table(table) for table in report.tables],
        "across_datasets": [_table(table) for table in report.overviews],
        "unreadable": [dataclasses.asdict(folder) for folder in report.unreadable],
        "repeats": [dataclasses.asdict(folder) for folder in report.repeats],
    }
    return json.dumps(record, indent=2, default=str) + "\n"


def _table(table: ReportTable) -> Record:
    return {
        "dataset": table.dataset,
        "protocol": table.protocol,
        "test_domains": table.test_domains,
        "metric": table.compared.name,
        "against": table.against,
        "shared": table.shared,
        "rows": [_row(row, table) for row in table.rows],
        "published_rows": [{"label": row.label, **(_published(row) or {})} for row in table.quoted],
        "sensitivity": [
            {"setting": swept.setting, "label": label, "test_domain": domain, "value": value}
            | _estimate(Estimate(by_seed))
            for swept in table.sensitivities
            for label, by_domain in swept.lines.items()
            for domain, points in by_domain.items()
            for value, by_seed in points.items()
        ],
    }


def _row(row: ReportRow, table: ReportTable) -> Record:
    validation = row.figures.get(ScoreKind.VALIDATION)
    return {
        "label": row.label,
        "setup": row.runs[0].setup if row.chosen is None and not table.is_overview else None,
        "chosen": row.chosen,
        **_estimates(row.held_out or {}, table),
        "difference": _difference(row, table),
        "oracle": ScoreKind.ORACLE in row.figures,
        "validation": None if validation is None else _estimates(validation, table),
        "published": _published(row),
        "rule": row.domainbed_rule,
        "picks": [pick_record(pick) for pick in row.picks] if row.domainbed_rule else [],
        "missing": [dataclasses.asdict(gap) for gap in row.gaps],
        "runs": [
            {"path": run.path, "test_domain": run.test_domain, "seed": run.seed, "state": run.state}
            for run in row.runs
        ],
    }


def _difference(row: ReportRow, table: ReportTable) -> Record | None:
    if row.difference is None:
        return None
    note = difference_note(row, table)
    return {"mean": row.difference.mean, **dataclasses.asdict(row.difference), "note": note}


def pick_record(pick: Pick) -> Record:
    return {
        "test_domain": pick.run.split,
        "seed": pick.run.seed,
        "draw": pick.number,
        "step": pick.step,
        "score": pick.score,
        "test_accuracy": pick.run.scores["test_accuracy"],
        "compared": pick.compared,
        "path": str(pick.run.path),
        **seen_record(bool(pick.run.seen_test_domains)),
    }


def seen_record(is_seen: bool) -> Record:
    """The mark of a held-out score whose domain the run's start may have trained on."""
    return {"seen_test_domain": True} if is_seen else {}


def _published(row: ReportRow | PublishedRow) -> Record | None:
    shares = {column: round(percent / 100, 3) for column, percent in row.published.items()}
    return _by_kind(dict(shares)) | {"note": published_note(row)} if shares else None


def _estimates(cells: Cells, table: ReportTable) -> Record:
    known = {column: _estimate(cell) for column, cell in cells.items()}
    return _by_kind({column: known.get(column) for column in table.columns})


def _estimate(cell: Estimate) -> Record:
    record = {"mean": cell.mean, "standard_error": cell.standard_error, "by_seed": cell.by_seed}
    classes = {"classes": cell.classes} if cell.classes else {}
    return record | classes | seen_record(cell.is_seen)


def _by_kind(values: dict[Column, object]) -> Record:
    return {
        "domains": {column.title: value for column, value in values.items() if column.is_domain},
        "summary": {
            column.title: value for column, value in values.items() if not column.is_domain
        },
    }
