"""How a sweep stands: its jobs, its table, and in a search the winners."""

import dataclasses
import statistics
from collections import defaultdict

from featcache.errors import DcclError, first_few
from featcache.text import counted
from trainer.jobs.job import Job, State
from trainer.jobs.status import standing, tally
from trainer.runs.folder import Record
from trainer.sweeps.plan import Plan

Table = tuple[list[str], list[list[str]]]


def listing(plan: Plan) -> Record:
    """What a dry run shows."""
    unfinished = plan.unfinished_runs()
    jobs = [
        {
            "name": job.name,
            "label": order["label"],
            **_place(order),
            "path": order["makes"],
            "finished": job not in unfinished,
            "settings": order["settings"],
        }
        for job, order in plan.runs.items()
    ]
    return {"out": str(plan.out), "caches": _caches(plan), "jobs": jobs}


def summary(plan: Plan, *, choose: bool = False) -> Record:
    standings = [
        # A run whose result is damaged cannot say where in the table it belongs.
        dataclasses.replace(standing(job), label=order.get("label"), **_place(order))
        for job, order in plan.runs.items()
    ]
    jobs = [dataclasses.asdict(one) for one in standings]
    counts = tally(one.state for one in standings)
    chosen = {"chosen": winners(plan)} if choose else {}
    return {"out": str(plan.out), "caches": _caches(plan), "counts": counts, "jobs": jobs, **chosen}


def finished_results(plan: Plan) -> list[Record]:
    """What `dccl train` gives."""
    return [result for job in plan.runs if (result := _result(job))]


def refuse_if_unfinished(plan: Plan) -> None:
    left = [one for one in map(standing, plan.runs) if one.state != State.FINISHED]
    if left:
        lines = [f"{one.name} ({one.state}): {one.detail}" for one in left]
        raise DcclError(
            f"{len(left):,} of {counted(len(plan.runs), 'run')} did not finish:\n"
            f"{first_few(lines)}\n"
            "`dccl status` names their logs, and the same command tries them again."
        )


def winners(plan: Plan) -> list[Record]:
    """For each held-out domain, the row with the best source validation, as a mean over seeds.

    Each domain chooses alone: the other runs validate on it. Nothing wins until all have finished.
    """
    contests: dict[tuple[str, str], dict[str, list[Record | None]]] = defaultdict(dict)
    for job, order in plan.runs.items():
        rows = contests[order["heading"]["dataset"], order["heading"]["test_domain"]]
        rows.setdefault(order["label"], []).append(_result(job))
    chosen = []
    for (dataset, domain), rows in contests.items():
        finished = {label: [run for run in runs if run] for label, runs in rows.items()}
        if finished != rows:
            continue
        label = max(finished, key=lambda label: _mean(finished[label], "val"))
        runs = finished[label]
        chosen.append(
            {
                "dataset": dataset,
                "test_domain": domain,
                "label": label,
                "metric": runs[0]["metric"],
                "validation": _mean(runs, "val"),
                "test": _mean(runs, "test"),
                "runs": [run["path"] for run in runs],
            }
        )
    return chosen


def tables(jobs: list[Record], score: str) -> dict[str, Table]:
    """For each dataset, `score` by row and held-out domain, as a mean over seeds."""
    by_dataset = defaultdict(list)
    for job in jobs:
        by_dataset[job["dataset"]].append(job)
    return {dataset: _table(own, score) for dataset, own in by_dataset.items()}


def _table(jobs: list[Record], score: str) -> Table:
    domains = list(dict.fromkeys(job["test_domain"] for job in jobs))
    cells: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for job in jobs:
        cells[job["label"]][job["test_domain"]].append(job)

    def mean(runs: list[Record]) -> float | None:
        """None if a seed is missing: a mean over the rest could not be compared."""
        is_whole = runs and all(run["state"] == State.FINISHED for run in runs)
        return statistics.fmean(run[score] for run in runs) if is_whole else None

    rows = []
    for label, by_domain in cells.items():
        means = [mean(by_domain[domain]) for domain in domains]
        known = [value for value in means if value is not None]
        means.append(statistics.fmean(known) if known == means else None)
        rows.append([label, *("-" if value is None else f"{100 * value:.1f}" for value in means)])
    return ["", *domains, "mean"], rows


def _place(order: Record) -> Record:
    return {key: order["heading"][key] for key in ("dataset", "algorithm", "test_domain", "seed")}


def _caches(plan: Plan) -> list[Record]:
    return [
        {
            "path": str(path),
            "bytes": needed.size,
            "existed": needed.build is None,
            **{
                key: getattr(needed.cache.identity, key) for key in ("backbone", "augment", "views")
            },
        }
        for path, needed in plan.caches.items()
    ]


def _result(job: Job) -> Record | None:
    run = job.run
    return run.read_result() | {"path": str(run.path)} if run and run.is_finished else None


def _mean(runs: list[Record], part: str) -> float:
    return statistics.fmean(run[f"{part}_{run['metric']}"] for run in runs)
