"""The table that closes `dccl train`."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

_WILDS_SETS = ("Camelyon17", "iWildCam")


def closing_table(results: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """A header, a row for each held-out domain, and their mean."""
    first = results[0]
    columns = {"val_accuracy": "validation %", "test_accuracy": "test %"}
    if first["metric"] == "macro_f1":
        columns["test_macro_f1"] = "test macro F1"
    if first["test_worst_domain_accuracy"] != first["test_accuracy"]:  # it tests on several
        columns["test_worst_domain_accuracy"] = "worst domain %"

    columns = {key: title for key, title in columns.items() if first[key] is not None}

    def row(
        name: str, runs: list[dict[str, Any]], reduce: Callable[[Iterable[float]], float]
    ) -> list[str]:
        return [name, *(f"{100 * reduce(run[key] for run in runs):.1f}" for key in columns)]

    rows = [
        [*row(run["test_domain"], [run], min), f"{run['seconds_per_step']:.3g}"] for run in results
    ]
    if len(results) > 1:
        rows.append([*row("mean", results, statistics.fmean), ""])
        if first["benchmark"] in _WILDS_SETS:
            rows.append([*row("worst", results, min), ""])
    return ["held out", *columns.values(), "s/step"], rows
