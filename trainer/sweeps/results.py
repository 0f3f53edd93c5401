"""The results of a sweep: its jobs, its table, and in a search the winners."""

import dataclasses
import statistics

from featcache.errors import DcclError, first_few
from featcache.text import counted
from trainer.jobs.job import JobState
from trainer.jobs.order import JobOrder
from trainer.jobs.status import statuses_of, tally
from trainer.reports.formats.json import pick_record, seen_record
from trainer.reports.inventory import Inventory
from trainer.reports.report import Report, build_report
from trainer.reports.table import ReportRow, ReportTable
from trainer.runs.folder import Record, RunFolder
from trainer.runs.search import DOMAINBED_RULES, Search, SelectionRule, grouped, markers_of
from trainer.sweeps.plan import Plan


def listing(plan: Plan) -> Record:
    """What a dry run shows."""
    unfinished = plan.unfinished_runs()
    jobs = [
        {
            "name": job.name,
            "label": order.label,
            **_place(order),
            "path": str(order.output),
            "finished": job not in unfinished,
            "settings": order.settings,
        }
        for job, order in plan.runs.items()
    ]
    return {"out": str(plan.out), "caches": _caches(plan), "jobs": jobs}


def summary(plan: Plan) -> Record:
    statuses = statuses_of(plan.runs)
    # A run whose result is damaged cannot say where in the table it belongs.
    jobs = [
        dataclasses.asdict(status) | {"label": order.label, **_place(order)}
        for status, order in zip(statuses, plan.runs.values(), strict=True)
    ]
    counts = tally(status.state for status in statuses)
    record = {"out": str(plan.out), "caches": _caches(plan), "counts": counts, "jobs": jobs}
    if plan.rule is None:
        return record
    chosen = _seeds_winners(plan) if plan.rule in DOMAINBED_RULES else _shared_winners(plan)
    return record | {"chosen": chosen}


def report(plan: Plan) -> Report:
    """Of the sweep's own runs, under the names that its file gives the rows."""
    inventory = Inventory()
    for order in plan.runs.values():
        inventory.add(RunFolder(order.output), order.record)
    # A run may be in other searches too. Those of `choose = true` keep its test score hidden.
    own = {plan.runs[job].output: markers for job, markers in plan.markers.items()}
    names = {plan.runs[job].output: name for job, name in plan.names.items()}
    for number, run in enumerate(inventory.runs):
        markers = own.get(run.path) or {
            marker for marker in markers_of(run) if marker.rule is SelectionRule.MEAN_VALIDATION
        }
        searches = frozenset(marker.name for marker in markers)
        inventory.runs[number] = dataclasses.replace(
            run, searches=searches, row_name=names.get(run.path)
        )
    built = build_report(inventory)
    return _in_order(built, plan) if plan.is_ordered else built


def _in_order(built: Report, plan: Plan) -> Report:
    """As planned, with a search's row after its candidates."""
    places = {order.output: number for number, order in enumerate(plan.runs.values())}

    def place(row: ReportRow) -> tuple[int, bool]:
        return max(places[run.path] for run in row.all_runs), row.search is not None

    def ordered(tables: list[ReportTable]) -> list[ReportTable]:
        return [dataclasses.replace(table, rows=sorted(table.rows, key=place)) for table in tables]

    return dataclasses.replace(
        built, tables=ordered(built.tables), overviews=ordered(built.overviews)
    )


def finished_results(plan: Plan) -> list[Record]:
    """What `dccl train` gives."""
    runs = (job.run for job in plan.runs if job.run and job.run.is_finished)
    return [run.read_result() | {"path": str(run.path)} for run in runs]


def refuse_if_unfinished(plan: Plan) -> None:
    left = [status for status in statuses_of(plan.runs) if status.state != JobState.FINISHED]
    if left:
        lines = [f"{status.name} ({status.state}): {status.detail}" for status in left]
        raise DcclError(
            f"{len(left):,} of {counted(len(plan.runs), 'run')} did not finish:\n"
            f"{first_few(lines)}\n"
            "`dccl status` names their logs, and the same command tries them again."
        )


def _shared_winners(plan: Plan) -> list[Record]:
    """Under `choose = true`, the winner for each held-out domain whose runs have all finished."""
    built = report(plan)
    if built.unreadable:  # any of those might have won
        return []
    labels = {order.output: order.label for order in plan.runs.values()}
    winners = []
    for table in built.tables:
        if table.is_detail:
            continue
        # Not the table's own search, which it lacks if the sweep has only one row.
        search = Search.over(row.runs for row in table.rows if row.search is None)
        waiting = {run.split for run in search.runs if not run.is_finished}
        decided = [pick.run for pick in search.picks() if pick.run.split not in waiting]
        winners += [
            {
                "dataset": table.dataset,
                "test_domain": runs[0].split,
                "label": labels[runs[0].path],
                "metric": table.metric,
                "validation": statistics.fmean(run.validation_score for run in runs),
                "test": statistics.fmean(run.scores[f"test_{table.metric}"] for run in runs),
                "runs": [str(run.path) for run in runs],
                **seen_record(any(run.seen_test_domains for run in runs)),
            }
            for runs in grouped(decided, lambda run: run.split)
        ]
    return winners


def _seeds_winners(plan: Plan) -> list[Record]:
    """Under DomainBed's rules, the winner for each row, domain and seed that has all its runs."""
    return [
        {"dataset": table.dataset, "label": row.label, "rule": plan.rule} | pick_record(pick)
        for table in report(plan).tables
        for row in table.rows
        if row.search and row.domainbed_rule and not table.is_detail
        for pick in row.picks
        if pick.compared == len(row.search.candidates)
    ]


def _place(order: JobOrder) -> Record:
    keys = ("dataset", "source", "algorithm", "test_domain", "seed")
    place = {key: order.record[key] for key in keys}
    return place | {"train_domains": order.record.get("train_domains")}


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
