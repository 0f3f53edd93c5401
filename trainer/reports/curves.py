"""What the runs logged as they trained, averaged over seeds."""

import math
import statistics

from trainer.reports.inventory import LeftOut
from trainer.reports.table import Row
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.run import Run, State

TERM = "losses/"  # before the name of a term of the training loss

Curve = dict[int, float]  # by step
Curves = dict[str, dict[str, Curve]]  # by quantity, then by held-out domain


def curves_of(row: Row, unreadable: list[LeftOut]) -> Curves:
    """A run whose log cannot be read is added to `unreadable`; its result still counts."""
    logs: dict[str, dict[str, list[Curve]]] = {}
    for run in row.runs:
        if run.state is not State.FINISHED:
            continue
        try:
            for quantity, curve in _logged(run).items():
                if row.held_out is not None or not quantity.startswith("oracle_"):
                    logs.setdefault(quantity, {}).setdefault(run.test_domain, []).append(curve)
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
    scores = {name: line[name] for name in line if name.startswith(("val_", "oracle_"))}
    return scores | {TERM + name: loss for name, loss in line["losses"].items()}


def _mean(seeds: list[Curve]) -> Curve:
    """Up to where the first seed stopped: past it, the mean would jump."""
    steps = sorted(set(seeds[0]).intersection(*seeds))
    return {step: statistics.fmean(curve[step] for curve in seeds) for step in steps}
