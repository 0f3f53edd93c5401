"""One page that needs nothing else: no script, no font, no network."""

import dataclasses
from dataclasses import dataclass

import jinja2

from trainer.reports import charts
from trainer.reports.curves import Plot, plots_of, sensitivity_plot
from trainer.reports.inventory import LeftOut
from trainer.reports.report import Report
from trainer.reports.sheet import Sheet, left_out, sheet_of, visible
from trainer.reports.table import ReportTable

_PANEL_SIZES = {2: (530, 300), 3: (350, 200), 4: (260, 160)}  # by how many stand side by side
_FEW_LINES = 5


@dataclass(frozen=True)
class Section:
    table: ReportTable
    sheet: Sheet
    legend: dict[int, str]  # labels, by the number of their lines
    across: int  # panels side by side
    convergence: list[charts.Chart]
    terms: list[charts.Chart]
    sensitivities: list[tuple[charts.Chart, dict[int, str]]]  # each with its legend


def render(report: Report) -> str:
    unreadable = list(report.unreadable)
    sections = [_section(table, unreadable) for table in (*report.tables, *report.overviews)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.reports", "formats"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["visible"] = visible
    lines = [len(table.rows) for table in report.tables]
    lines += [len(swept.lines) for table in report.tables for swept in table.sensitivities]
    return environment.get_template("page.html.jinja").render(
        sections=sections,
        left_out=left_out(dataclasses.replace(report, unreadable=unreadable)),
        most_lines=max(lines, default=0),
    )


def _section(table: ReportTable, unreadable: list[LeftOut]) -> Section:
    plots = plots_of(table, unreadable)
    across = _across(len(plots.domains), len(plots.legend))
    size = _PANEL_SIZES[across]

    def drawn(every: list[Plot]) -> list[charts.Chart]:
        return [charts.draw(plot, size) for plot in every]

    swept = [sensitivity_plot(table, sensitivity) for sensitivity in table.sensitivities]
    return Section(
        table,
        sheet_of(table),
        plots.legend,
        across,
        drawn(plots.convergence),
        drawn(plots.terms),
        [(charts.draw(plot, size), legend) for plot, legend in swept],
    )


def _across(panels: int, lines: int) -> int:
    """Many lines need larger panels."""
    if panels <= 2 or lines > _FEW_LINES:
        return 2
    return 3 if panels in (3, 5, 6, 9) else 4
