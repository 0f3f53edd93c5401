"""Plans a sweep, or one `dccl train`, and has a cluster carry it out."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial

from distributed import Client
from rich.filesize import decimal

from featcache.backbones.weights import only_planning
from featcache.cache.format.identity import digest
from featcache.cluster import cluster_client, connect
from featcache.text import counted
from trainer.config.settings import TrainSettings
from trainer.jobs.job import State
from trainer.jobs.placement import Placement
from trainer.jobs.submission import submit
from trainer.jobs.workers import probe
from trainer.sweeps.definition import Sweep
from trainer.sweeps.plan import NativePrecision, Plan, plan_sweep, plan_training

log = logging.getLogger(__name__)


def run_sweep(sweep: Sweep, placement: Placement) -> Plan:
    if sweep.draws:
        log.info(f"Checking {counted(sweep.draws, 'draw')} of each row. Many take minutes.")
    return _run(partial(plan_sweep, sweep), sweep.device, placement, is_search=sweep.choose)


def run_training(settings: TrainSettings, placement: Placement) -> Plan:
    return _run(partial(plan_training, settings), settings.device, placement)


def _run(
    make_plan: Callable[[NativePrecision], Plan],
    device: str,
    placement: Placement,
    *,
    is_search: bool = False,
) -> Plan:
    with ExitStack() as stack:
        scheduler = placement.running_scheduler
        client: Client | None = stack.enter_context(connect(scheduler)) if scheduler else None
        with only_planning() if placement.dry_run else nullcontext():
            plan = make_plan(probe(device, client))
        if placement.dry_run:
            return plan
        runs, builds = plan.unfinished_runs(), plan.builds()
        _announce(plan)
        search = digest(sorted(job.name for job in plan.runs))[:10]
        for job, order in plan.runs.items():
            assert job.run is not None
            for name in [search] if is_search else [it.name for it in plan.entries.get(job, ())]:
                job.run.enter_search(name)
            if job not in runs and not job.is_recorded:
                job.write_order(order)
                job.end(State.FINISHED)
        if runs:
            workers = placement.workers and min(placement.workers, len(runs))
            client = client or stack.enter_context(cluster_client(None, workers, device))
            submit(client, builds | runs, plan.out, detach=placement.detach)
        return plan


def _announce(plan: Plan) -> None:
    for path, needed in plan.caches.items():
        if not needed.build:
            log.info(f"Using the cache {path}")
        elif plan.will_build(path):
            log.info(f"To build: the cache {path}, {decimal(needed.size)}")
    finished = len(plan.runs) - len(plan.unfinished_runs())
    log.info(f"{counted(len(plan.runs), 'run')}, {finished:,} of them finished already.")
