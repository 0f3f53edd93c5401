"""The plots of a table: what its runs logged as they trained, and validation by a setting."""

import itertools
import math
import statistics
from dataclasses import dataclass, field

from featcache.text import some
from trainer.reports.inventory import LeftOut
from trainer.reports.sensitivity import Sensitivity
from trainer.reports.table import (
    SEEN_MARK,
    TEST_PART_PROTOCOLS,
    Estimate,
    ReportRow,
    ReportTable,
    ScoreKind,
)
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.run import Run

TERM = "losses/"  # before the name of a term of the training loss

Curve = dict[float, float]  # by step, or by the position of a setting's value
Curves = dict[str, dict[str, Curve]]  # by quantity, then by held-out domain

_CONVERGENCE = {  # a title and a scale, by the name in metrics.jsonl
    "val_accuracy": ("Validation accuracy, %", 100),
    "val_balanced_accuracy": ("Validation balanced accuracy, %", 100),
    "val_macro_f1": ("Validation macro F1, %", 100),
    "val_loss": ("Validation loss", 1),
    "val_balanced_loss": ("Validation balanced loss", 1),
    "oracle_test_accuracy": ("Oracle: held-out accuracy, %", 100),
}
_TERMS = {
    "ce": "Cross-entropy",
    "cdc": "CDC, cross-domain contrast",
    "pma": "PMA, pre-trained model anchoring",
    "gt": "GT, generative transformation",
    "contrast": "Contrastive loss",
    "gen": "Generative loss, as printed",
    "pcl": "PCL, proxy contrast",
    "alignment": "Positive alignment",
    "teacher": "Teacher",
}


@dataclass(frozen=True)
class Plot:
    title: str
    scale: float
    panels: dict[str, dict[int, Curve]]  # by held-out domain, then by the number of the row
    x_title: str = "step"
    ticks: dict[float, str] = field(default_factory=dict)  # a setting's values, by position
    errors: dict[tuple[str, int], Curve] = field(default_factory=dict)  # by panel and line


@dataclass(frozen=True)
class Plots:
    legend: dict[int, str]
    domains: list[str]
    convergence: list[Plot]
    terms: list[Plot]


def plots_of(table: ReportTable, unreadable: list[LeftOut]) -> Plots:
    # A row of `choose = true` would only repeat the curves of its candidates.
    rows = [row for row in table.rows if row.search is None or row.domainbed_rule]
    if table.is_detail or table.is_overview:
        rows = []
    by_row: dict[int, Curves] = {}
    for number, row in enumerate(rows):
        curves = curves_of(row, unreadable)
        if curves:
            by_row[number] = curves
    logged, reached = set(), set()
    for curves in by_row.values():
        logged |= {quantity for quantity, by_domain in curves.items() if by_domain}
        reached |= {domain for by_domain in curves.values() for domain in by_domain}
    domains = [domain for domain in table.test_domains if domain in reached]

    def plot(quantity: str, title: str, scale: float = 1) -> Plot:
        panels: dict[str, dict[int, Curve]] = {domain: {} for domain in domains}
        for number, curves in by_row.items():
            for domain, curve in curves.get(quantity, {}).items():
                panels[domain][number] = curve
        return Plot(title, scale, panels)

    def name(row: ReportRow) -> str:
        label = f"{row.label} (oracle)" if list(row.figures) == [ScoreKind.ORACLE] else row.label
        seen = sorted({domain for run in row.runs for domain in run.seen_test_domains})
        if not seen:
            return label
        what = "the test images" if table.protocol in TEST_PART_PROTOCOLS else some(seen)
        return f"{label} ({SEEN_MARK} its start may have seen {what})"

    others = sorted(name.removeprefix(TERM) for name in logged if name.startswith(TERM))
    terms = [name for name in dict.fromkeys([*_TERMS, *others]) if name in others]
    return Plots(
        legend={number: name(rows[number]) for number in by_row},
        domains=domains,
        convergence=[plot(name, *look) for name, look in _CONVERGENCE.items() if name in logged],
        terms=[plot(TERM + name, _TERMS.get(name, name)) for name in terms],
    )


def sensitivity_plot(table: ReportTable, swept: Sensitivity) -> tuple[Plot, dict[int, str]]:
    """With its legend."""
    lines = list(swept.lines.values())
    values = sorted({value for line in lines for points in line.values() for value in points})
    positions, is_logarithmic = _positions(values)
    panels: dict[str, dict[int, Curve]] = {}
    errors = {}
    for domain, (number, line) in itertools.product(table.test_domains, enumerate(lines)):
        if domain in line:
            cells = {positions[value]: Estimate(seeds) for value, seeds in line[domain].items()}
            panels.setdefault(domain, {})[number] = {x: cell.mean for x, cell in cells.items()}
            errors[domain, number] = {x: cell.standard_error or 0 for x, cell in cells.items()}
    title, scale = _CONVERGENCE[f"val_{table.metric}"]
    x_title = f"{swept.setting} (log scale)" if is_logarithmic else swept.setting
    ticks = {position: f"{value:g}" for value, position in positions.items()}
    plot = Plot(f"{title}, by {x_title}", scale, panels, x_title, ticks, errors)
    return plot, dict(enumerate(swept.lines))


def _positions(values: list[float]) -> tuple[dict[float, float], bool]:
    """Sorted values that span a factor of ten go on a log scale, with a 0 one step to the left."""
    positive = [value for value in values if value > 0]
    if values[0] < 0 or positive[-1] / positive[0] < 9.99:
        return {value: value for value in values}, False
    logs = {value: math.log10(value) for value in positive}
    step = math.log10(positive[-1] / positive[0]) / (len(positive) - 1)
    return ({0.0: logs[positive[0]] - step} if values[0] == 0 else {}) | logs, True


def curves_of(row: ReportRow, unreadable: list[LeftOut]) -> Curves:
    """A run whose log cannot be read is added to `unreadable`; its result still counts."""
    logs: dict[str, dict[str, list[Curve]]] = {}
    for run in row.runs:
        if not run.is_finished or not run.steps:  # a probe takes none
            continue
        try:
            for quantity, curve in _logged(run).items():
                if row.held_out is not None or not quantity.startswith("oracle_"):
                    logs.setdefault(quantity, {}).setdefault(run.split, []).append(curve)
        except (RunError, OSError, ValueError, KeyError, TypeError, AttributeError):
            reason = "metrics.jsonl is absent or damaged, so this run is in no curve"
            unreadable.append(LeftOut(run.path, reason))
    curves: Curves = {}
    for quantity, by_domain in logs.items():
        means = {domain: _mean(seeds) for domain, seeds in by_domain.items()}
        curves[quantity] = {domain: mean for domain, mean in means.items() if mean}
    return curves


def _logged(run: Run) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for line in RunFolder(run.path).read_metrics():
        for quantity, value in _values(line).items():
            if math.isfinite(value):
                curves.setdefault(quantity, {})[int(line["step"])] = value
    if not curves:
        raise ValueError("an empty log")
    return curves


def _values(line: Record) -> dict[str, float]:
    scores = {name: line[name] for name in line if name in _CONVERGENCE}
    return scores | {TERM + name: loss for name, loss in line["losses"].items()}


def _mean(seeds: list[Curve]) -> Curve:
    """Up to where the first seed stopped: past it, the mean would jump."""
    steps = sorted(set(seeds[0]).intersection(*seeds))
    return {step: statistics.fmean(curve[step] for curve in seeds) for step in steps}
