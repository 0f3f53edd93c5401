"""The whole report, unrounded, with the runs behind each row. Scores are from 0 to 1."""

import dataclasses
import json

from trainer.reports.report import Report
from trainer.reports.sheet import published_note
from trainer.reports.table import Column, Row, Table
from trainer.runs.folder import Record


def render(report: Report) -> str:
    record = {
        "tables": [_table(table) for table in report.tables],
        "unreadable": [dataclasses.asdict(folder) for folder in report.unreadable],
        "repeats": [dataclasses.asdict(folder) for folder in report.repeats],
    }
    return json.dumps(record, indent=2, default=str) + "\n"


def _table(table: Table) -> Record:
    return {
        "dataset": table.dataset,
        "protocol": table.protocol,
        "test_domains": table.test_domains,
        "shared": table.shared,
        "rows": [_row(row, table) for row in table.rows],
    }


def _row(row: Row, table: Table) -> Record:
    measured = {
        column: {"mean": cell.mean, "standard_error": cell.standard_error, "by_seed": cell.by_seed}
        for column, cell in row.cells.items()
    }
    shares = {column: round(percent / 100, 3) for column, percent in row.published.items()}
    return {
        "label": row.label,
        "setup": row.runs[0].setup if row.chosen is None else None,
        "chosen": row.chosen,
        **_by_kind({column: measured.get(column) for column in table.columns}),
        "published": _by_kind(dict(shares)) | {"note": published_note(row)} if shares else None,
        "missing": [dataclasses.asdict(gap) for gap in row.gaps],
        "runs": [
            {"path": run.path, "test_domain": run.test_domain, "seed": run.seed, "state": run.state}
            for run in row.runs
        ],
    }


def _by_kind(values: dict[Column, object]) -> Record:
    return {
        "domains": {column.title: value for column, value in values.items() if column.is_domain},
        "summary": {
            column.title: value for column, value in values.items() if not column.is_domain
        },
    }
