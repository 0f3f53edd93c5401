"""The whole report, unrounded, with the runs behind each row. Scores are from 0 to 1."""

import dataclasses
import json

from trainer.reports.report import Report
from trainer.reports.sheet import published_note
from trainer.reports.table import Cells, Column, Row, Source, Table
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
    validation = row.figures.get(Source.VALIDATION)
    shares = {column: round(percent / 100, 3) for column, percent in row.published.items()}
    return {
        "label": row.label,
        "setup": row.runs[0].setup if row.chosen is None else None,
        "chosen": row.chosen,
        **_estimates(row.held_out or {}, table),
        "oracle": Source.ORACLE in row.figures,
        "validation": None if validation is None else _estimates(validation, table),
        "published": _by_kind(dict(shares)) | {"note": published_note(row)} if shares else None,
        "missing": [dataclasses.asdict(gap) for gap in row.gaps],
        "runs": [
            {"path": run.path, "test_domain": run.test_domain, "seed": run.seed, "state": run.state}
            for run in row.runs
        ],
    }


def _estimates(cells: Cells, table: Table) -> Record:
    known = {
        column: {"mean": cell.mean, "standard_error": cell.standard_error, "by_seed": cell.by_seed}
        for column, cell in cells.items()
    }
    return _by_kind({column: known.get(column) for column in table.columns})


def _by_kind(values: dict[Column, object]) -> Record:
    return {
        "domains": {column.title: value for column, value in values.items() if column.is_domain},
        "summary": {
            column.title: value for column, value in values.items() if not column.is_domain
        },
    }
