"""What the runs logged as they trained, averaged over seeds."""

import math
import statistics
from dataclasses import dataclass

from trainer.reports.inventory import LeftOut
from trainer.reports.table import Row, Source, Table
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.run import Run, State

TERM = "losses/"  # before the name of a term of the training loss

Curve = dict[int, float]  # by step
Curves = dict[str, dict[str, Curve]]  # by quantity, then by held-out domain

_CONVERGENCE = {  # a title and a scale, by the name in metrics.jsonl
    "val_accuracy": ("Validation accuracy, %", 100),
    "val_macro_f1": ("Validation macro F1, %", 100),
    "val_loss": ("Validation loss", 1),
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


@dataclass(frozen=True)
class Plots:
    legend: dict[int, str]
    domains: list[str]
    convergence: list[Plot]
    terms: list[Plot]


def plots_of(table: Table, unreadable: list[LeftOut]) -> Plots:
    is_repeat = table.is_detail or table.is_overview
    rows = [row for row in table.rows if (row.chosen is None or row.search) and not is_repeat]
    curves = {number: its for number, row in enumerate(rows) if (its := curves_of(row, unreadable))}
    logged = {quantity for its in curves.values() for quantity in its if its[quantity]}
    domains = [
        domain
        for domain in table.test_domains
        if any(domain in by_domain for its in curves.values() for by_domain in its.values())
    ]

    def plot(quantity: str, title: str, scale: float = 1) -> Plot:
        panels: dict[str, dict[int, Curve]] = {domain: {} for domain in domains}
        for number, its in curves.items():
            for domain, curve in its.get(quantity, {}).items():
                panels[domain][number] = curve
        return Plot(title, scale, panels)

    def name(row: Row) -> str:
        return row.label + " (oracle)" * (list(row.figures) == [Source.ORACLE])

    others = sorted(name.removeprefix(TERM) for name in logged if name.startswith(TERM))
    terms = [name for name in dict.fromkeys([*_TERMS, *others]) if name in others]
    return Plots(
        legend={number: name(rows[number]) for number in curves},
        domains=domains,
        convergence=[plot(name, *look) for name, look in _CONVERGENCE.items() if name in logged],
        terms=[plot(TERM + name, _TERMS.get(name, name)) for name in terms],
    )


def curves_of(row: Row, unreadable: list[LeftOut]) -> Curves:
    """A run whose log cannot be read is added to `unreadable`; its result still counts."""
    logs: dict[str, dict[str, list[Curve]]] = {}
    for run in row.runs:
        if run.state is not State.FINISHED or not run.steps:  # a probe takes none
            continue
        try:
            for quantity, curve in _logged(run).items():
                if row.held_out is not None or not quantity.startswith("oracle_"):
                    logs.setdefault(quantity, {}).setdefault(run.split, []).append(curve)
        except (RunError, OSError, ValueError, KeyError, TypeError, AttributeError):
            reason = "metrics.jsonl is absent or damaged, so this run is in no curve"
            unreadable.append(LeftOut(run.path, reason))
    return {
        quantity: {domain: mean for domain, seeds in domains.items() if (mean := _mean(seeds))}
        for quantity, domains in logs.items()
    }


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
