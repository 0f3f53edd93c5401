"""How a sweep stands: its jobs, its table, and in a search the winners."""

import dataclasses
import statistics
from pathlib import Path

from featcache.errors import DcclError, first_few
from featcache.text import counted
from trainer.jobs.job import State
from trainer.jobs.status import standings, tally
from trainer.reports.formats.json import pick_record
from trainer.reports.inventory import Inventory
from trainer.reports.report import Report, build_report
from trainer.runs.folder import Record, RunFolder
from trainer.runs.search import grids, rankings
from trainer.sweeps.plan import Plan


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
    found = standings(plan.runs)
    # A run whose result is damaged cannot say where in the table it belongs.
    jobs = [
        dataclasses.asdict(one) | {"label": order.get("label"), **_place(order)}
        for one, order in zip(found, plan.runs.values(), strict=True)
    ]
    counts = tally(one.state for one in found)
    chosen = {"chosen": _chosen(plan)} if choose else {}
    chosen |= {"chosen": _picks(plan)} if plan.entries else {}
    return {"out": str(plan.out), "caches": _caches(plan), "counts": counts, "jobs": jobs, **chosen}


def report(plan: Plan) -> Report:
    """Of the sweep's own runs, under the names that its file gives the rows."""
    found = Inventory()
    for order in plan.runs.values():
        found.add(RunFolder(Path(order["makes"])), order["heading"])
    # A run may be in other searches too.
    own = {job.name: {f"search-{it.name}" for it in its} for job, its in plan.entries.items()}
    found.runs = [
        dataclasses.replace(run, searches=frozenset(own.get(run.path.name) or grids(run)))
        for run in found.runs
    ]
    named = (order for order in plan.runs.values() if order["is_named"])
    return build_report(found, names={Path(order["makes"]): order["label"] for order in named})


def finished_results(plan: Plan) -> list[Record]:
    """What `dccl train` gives."""
    runs = (job.run for job in plan.runs if job.run and job.run.is_finished)
    return [run.read_result() | {"path": str(run.path)} for run in runs]


def refuse_if_unfinished(plan: Plan) -> None:
    left = [one for one in standings(plan.runs) if one.state != State.FINISHED]
    if left:
        lines = [f"{one.name} ({one.state}): {one.detail}" for one in left]
        raise DcclError(
            f"{len(left):,} of {counted(len(plan.runs), 'run')} did not finish:\n"
            f"{first_few(lines)}\n"
            "`dccl status` names their logs, and the same command tries them again."
        )


def _chosen(plan: Plan) -> list[Record]:
    """The winner for each held-out domain on which all runs have finished."""
    built, labels = report(plan), _labels(plan)
    chosen = []
    for table in () if built.unreadable else built.tables:
        pools = [row.runs for row in table.rows if row.chosen is None and not table.is_detail]
        waiting = {run.split for pool in pools for run in pool if not run.scores}
        chosen += [
            {
                "dataset": table.dataset,
                "test_domain": domain,
                "label": labels[runs[0].path],
                "metric": table.metric,
                "validation": statistics.fmean(run.validation_score for run in runs),
                "test": statistics.fmean(run.scores[f"test_{table.metric}"] for run in runs),
                "runs": [str(run.path) for run in runs],
            }
            for domain, (runs, *_) in rankings(pools).items()
            if domain not in waiting
        ]
    return chosen


def _picks(plan: Plan) -> list[Record]:
    """Under a rule, the winner for each row, held-out domain and seed that has all of its runs."""
    return [
        {"dataset": table.dataset, "label": row.label, "rule": row.search.rule} | pick_record(pick)
        for table in report(plan).tables
        for row in table.rows
        if row.search and not table.is_detail
        for pick in row.picks
        if pick.compared == row.search.size
    ]


def _labels(plan: Plan) -> dict[Path, str]:
    return {Path(order["makes"]): order["label"] for order in plan.runs.values()}


def _place(order: Record) -> Record:
    keys = ("dataset", "source", "algorithm", "test_domain", "seed")
    place = {key: order["heading"][key] for key in keys}
    return place | {"train_domains": order["heading"].get("train_domains")}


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
