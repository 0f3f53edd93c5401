"""The curves for a paper: a page for each table and quantity, to \\includegraphics[page=N]."""

import io
import logging
import math
from typing import Any

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from trainer.reports.curves import Plot, plots_of, sensitivity_plot
from trainer.reports.inventory import LeftOut
from trainer.reports.report import Report
from trainer.reports.sheet import visible
from trainer.runs.folder import RunError

log = logging.getLogger(__name__)

# Publishers refuse Type 3 fonts, and a name with a $ in it is no formula.
_STYLE: Any = {"pdf.fonttype": 42, "text.parse_math": False, "font.size": 8}
_PANEL_INCHES = (2.2, 1.9)
_LEGEND_LINE_INCHES = 0.17
_DASHES = ("-", "--", ":", "-.")
_COLOURS = 10


def render(report: Report) -> bytes:
    unreadable = list[LeftOut]()
    pages = []
    for table in report.tables:
        plots = plots_of(table, unreadable)
        pages += [(table.dataset, plot, plots.legend) for plot in plots.convergence + plots.terms]
    for table in report.tables:
        pages += [(table.dataset, *sensitivity_plot(table, swept)) for swept in table.sensitivities]
    for folder in (*report.unreadable, *unreadable):
        log.warning(visible(f"Unreadable: {folder.path}: {folder.reason}"))
    if not pages:
        raise RunError("No finished run has a curve. For tables alone, write a .tex or .md file.")
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE), PdfPages(file, metadata={"CreationDate": None}) as pdf:
        for page in pages:
            pdf.savefig(draw(*page), bbox_inches="tight")
    return file.getvalue()


def draw(dataset: str, plot: Plot, legend: dict[int, str]) -> Figure:
    across = len(plot.panels) if len(plot.panels) <= 4 else 3
    down, (width, height) = math.ceil(len(plot.panels) / across), _PANEL_INCHES
    below = _LEGEND_LINE_INCHES * math.ceil(len(legend) / across) + 0.3
    figure = Figure((width * across + 0.5, height * down + below), layout="constrained")
    figure.suptitle(visible(f"{dataset}. {plot.title}"))
    lines = {}
    for place, (domain, curves) in enumerate(plot.panels.items(), 1):
        axes = figure.add_subplot(down, across, place, title=visible(domain))
        axes.set_xlabel(visible(plot.x_title))
        if plot.ticks:
            axes.set_xticks(list(plot.ticks), list(plot.ticks.values()))
        axes.spines[["top", "right"]].set_visible(False)
        for number, curve in curves.items():
            (lines[number],) = axes.plot(
                list(curve),
                [plot.scale * value for value in curve.values()],
                color=f"C{number % _COLOURS}",
                linestyle=_DASHES[(number + number // _COLOURS) % len(_DASHES)],
                linewidth=1.1,
                marker="." if len(curve) == 1 or plot.ticks else "",
            )
            for x, error in plot.errors.get((domain, number), {}).items():
                low, high = (plot.scale * (curve[x] + sign * error) for sign in (-1, 1))
                axes.vlines(x, low, high, color=lines[number].get_color(), linewidth=0.7)
    numbers = sorted(lines)
    figure.legend(
        [lines[number] for number in numbers],
        [visible(legend[number]) for number in numbers],
        loc="outside lower center",
        ncols=across,
        frameon=False,
    )
    return figure
