"""One page that needs nothing else: no script, no font, no network."""

import dataclasses
from dataclasses import dataclass

import jinja2

from trainer.reports import charts
from trainer.reports.curves import TERM, Curve, curves_of
from trainer.reports.inventory import LeftOut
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

    def chart(quantity: str, title: str, scale: float = 1) -> charts.Chart:
        panels: dict[str, dict[int, Curve]] = {domain: {} for domain in domains}
        for number, its in curves.items():
            for domain, curve in its.get(quantity, {}).items():
                panels[domain][number] = curve
        return charts.draw(title, panels, _PANEL_SIZES[across], scale)

    others = sorted(name.removeprefix(TERM) for name in logged if name.startswith(TERM))
    terms = [name for name in dict.fromkeys([*_TERMS, *others]) if name in others]
    return Section(
        table,
        sheet_of(table),
        legend={number: rows[number].label for number in curves},
        across=across,
        convergence=[chart(name, *look) for name, look in _CONVERGENCE.items() if name in logged],
        terms=[chart(TERM + name, _TERMS.get(name, name)) for name in terms],
    )


def _across(panels: int, lines: int) -> int:
    """Many lines need larger panels."""
    if panels <= 2 or lines > _FEW_LINES:
        return 2
    return 3 if panels in (3, 5, 6, 9) else 4
