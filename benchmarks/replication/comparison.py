"""Where a run's curves part from the authors', and how its result stands to theirs."""

import statistics
import tomllib
from pathlib import Path

from trainer.reports.inventory import runs_under
from trainer.runs.folder import Record, RunFolder
from trainer.runs.run import Run
from trainer.runs.search import grouped

AUTHORS = tomllib.loads(Path(__file__).with_name("authors.toml").read_text())
DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
# As a share of the authors' value. CE is small, and a few hard images move it.
LOSS_LIMITS = {"ce": 0.25, "cdc": 0.02, "pma": 0.02}
VALIDATION_LIMIT = 0.03  # single checkpoints are noisy

# Settings that leave the curves comparable, step for step.
_HARMLESS = {"steps", "eval_every", "tolerance", "track_test", "gt_view"}


def comparisons(folder: Path) -> list[Record]:
    """One for each set of DCCL's runs on PACS that differ only in their held-out domain."""
    runs, _ = runs_under(folder).distinct()
    comparable = [
        run
        for run in runs
        if (run.benchmark, run.algorithm, run.protocol) == ("PACS", "dccl", "leave-one-out")
    ]
    return [_compared(group) for group in grouped(comparable, _same_but_for_domain)]


def authors_curve(domain: str) -> list[Record]:
    curves = AUTHORS["curves"]
    return [dict(zip(curves["columns"], row, strict=True)) for row in curves[domain]]


def parted(ours: Record, authors: Record) -> list[str]:
    """The names of the figures that are further apart than their limit."""
    limits = {name: share * authors[name] for name, share in LOSS_LIMITS.items()}
    limits["val_accuracy"] = VALIDATION_LIMIT
    return [
        name
        for name, limit in limits.items()
        if name in ours and abs(ours[name] - authors[name]) > limit
    ]


def our_curve(metrics: list[Record]) -> list[Record]:
    """With the losses averaged as the authors' are, wherever our validations allow that."""
    window = AUTHORS["curves"]["window"]
    starts = [0, *(line["step"] for line in metrics)]
    curve = []
    for last, line in enumerate(metrics):
        if line["step"] % window or line["step"] - window not in starts:
            continue
        numbers = range(starts.index(line["step"] - window), last + 1)
        lengths = [starts[number + 1] - starts[number] for number in numbers]
        losses = {
            name: statistics.fmean([metrics[number]["losses"][name] for number in numbers], lengths)
            for name in line["losses"]
        }
        curve.append({"step": line["step"], **losses, "val_accuracy": line["val_accuracy"]})
    return curve


def _same_but_for_domain(run: Run) -> tuple[str, int]:
    return run.setup_key(), run.seed


def _compared(runs: list[Run]) -> Record:
    first = runs[0]
    domains = {run.test_domain: _of_domain(run) for run in sorted(runs, key=lambda run: run.split)}
    ours = {run.test_domain: 100 * run.scores["test_accuracy"] for run in runs if run.scores}
    results = {"ours": ours} | {
        result["name"]: result["percent"]
        for result in AUTHORS["results"]
        if result["steps"] == first.steps
    }
    return {
        "settings": {name: first.setup.get(name) for name in ("anchors", "gt_view", "precision")}
        | {"steps": first.steps, "seed": first.seed},
        "unlike_the_authors": _unlike(first),
        "domains": domains,
        "held_out_percent": {name: _with_mean(percent) for name, percent in results.items()},
    }


def _of_domain(run: Run) -> Record:
    curve = our_curve(RunFolder(run.path).read_metrics())
    ours = {point["step"]: point for point in curve}
    points = [
        {
            "ours": ours[authors["step"]],
            "authors": authors,
            "parted": parted(ours[authors["step"]], authors),
        }
        for authors in authors_curve(run.test_domain)
        if authors["step"] in ours
    ]
    facts = ("steps_run", "selected_steps", "val_accuracy", "seconds_per_step", "hardware")
    return {name: run.record.get(name) for name in facts} | {"points": points, "curve": curve}


def _unlike(run: Run) -> Record:
    ours = run.setup | {"images": run.images, "seed": run.seed}
    unlike = {
        name: ours[name] for name, value in AUTHORS["settings"].items() if ours[name] != value
    }
    return unlike | {name: value for name, value in run.departures.items() if name not in _HARMLESS}


def _with_mean(percent: dict[str, float]) -> dict[str, float]:
    """A mean of fewer domains would look like the paper's, and be none."""
    if percent.keys() != set(DOMAINS):
        return percent
    return percent | {"mean": statistics.fmean(percent.values())}
