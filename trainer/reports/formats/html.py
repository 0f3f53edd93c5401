"""One page that needs nothing else: no script, no font, no network."""

import dataclasses
from dataclasses import dataclass

import jinja2

from trainer.reports import charts
from trainer.reports.curves import Curve, Curves, Quantity, curves_of
from trainer.reports.finding import LeftOut
from trainer.reports.report import Report
from trainer.reports.sheet import Sheet, left_out, sheet_of, visible
from trainer.reports.table import Table

_CONVERGENCE = {  # a title and a scale, by the name in metrics.jsonl
    "val_accuracy": ("Validation accuracy, %", 100),
    "val_macro_f1": ("Validation macro F1, %", 100),
    "val_loss": ("Validation loss", 1),
    "oracle_test_accuracy": ("Oracle: held-out accuracy, %, never used for selection", 100),
}
_TERMS = {
    "ce": "Cross-entropy",
    "cdc": "CDC, cross-domain contrast",
    "pma": "PMA, pre-trained model anchoring",
    "gt": "GT, generative transformation",
    "contrast": "Contrastive loss, as printed",
    "gen": "Generative loss, as printed",
    "pcl": "PCL, proxy contrast",
    "alignment": "Positive alignment",
}
_PANEL_SIZES = {2: (530, 300), 3: (350, 200), 4: (260, 160)}  # by how many stand side by side
_FEW_LINES = 5


@dataclass(frozen=True)
class Section:
    table: Table
    sheet: Sheet
    legend: dict[int, str]  # labels, by the number of their lines
    across: int  # panels side by side
    convergence: list[charts.Chart]
    terms: list[charts.Chart]


def render(report: Report) -> str:
    unreadable = list(report.unreadable)
    sections = [_section(table, unreadable) for table in report.tables]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.reports", "formats"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["visible"] = visible
    return environment.get_template("page.html.jinja").render(
        sections=sections,
        left_out=left_out(dataclasses.replace(report, unreadable=unreadable)),
        most_lines=max(len(table.rows) for table in report.tables),
    )


def _section(table: Table, unreadable: list[LeftOut]) -> Section:
    rows = [row for row in table.rows if row.chosen is None]
    curves = {number: its for number, row in enumerate(rows) if (its := curves_of(row, unreadable))}
    logged = {quantity for its in curves.values() for quantity in its if its[quantity]}
    domains = [
        domain
        for domain in table.test_domains
        if any(domain in by_domain for its in curves.values() for by_domain in its.values())
    ]
    across = _across(len(domains), len(curves))

    def chart(quantity: Quantity, title: str, scale: float = 1) -> charts.Chart:
        panels = {domain: _lines(curves, quantity, domain) for domain in domains}
        return charts.draw(title, panels, _PANEL_SIZES[across], scale)

    others = sorted(it.name for it in logged if it.is_term and it.name not in _TERMS)
    return Section(
        table,
        sheet_of(table),
        legend={number: rows[number].label for number in curves},
        across=across,
        convergence=[
            chart(quantity, title, scale)
            for name, (title, scale) in _CONVERGENCE.items()
            if (quantity := Quantity(name)) in logged
        ],
        terms=[
            chart(quantity, _TERMS.get(name, name))
            for name in [*_TERMS, *others]
            if (quantity := Quantity(name, is_term=True)) in logged
        ],
    )


def _across(panels: int, lines: int) -> int:
    """Many lines need larger panels."""
    if panels <= 2 or lines > _FEW_LINES:
        return 2
    return 3 if panels in (3, 5, 6, 9) else 4


def _lines(curves: dict[int, Curves], quantity: Quantity, domain: str) -> dict[int, Curve]:
    return {
        number: its[quantity][domain]
        for number, its in curves.items()
        if domain in its.get(quantity, {})
    }
