"""Plans a sweep, or one `dccl train`, and has a cluster carry it out."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial

from distributed import Client
from rich.filesize import decimal

from featcache.backbones.weights import only_planning
from featcache.cluster import cluster_client, connect
from featcache.text import counted
from trainer.config.settings import TrainSettings
from trainer.jobs.job import JobState
from trainer.jobs.submission import submit
from trainer.jobs.workers import ClusterOptions, check_devices
from trainer.sweeps.definition import Sweep
from trainer.sweeps.plan import NativePrecision, Plan, plan_sweep, plan_training

log = logging.getLogger(__name__)


def run_sweep(sweep: Sweep, cluster: ClusterOptions) -> Plan:
    if sweep.draws:
        log.info(f"Checking {counted(sweep.draws, 'draw')} of each row. Many take minutes.")
    return _run(partial(plan_sweep, sweep), sweep.device, cluster)


def run_training(settings: TrainSettings, cluster: ClusterOptions) -> Plan:
    return _run(partial(plan_training, settings), settings.device, cluster)


def _run(
    make_plan: Callable[[NativePrecision], Plan], device: str, cluster: ClusterOptions
) -> Plan:
    with ExitStack() as stack:
        scheduler = cluster.running_scheduler
        client: Client | None = stack.enter_context(connect(scheduler)) if scheduler else None
        with only_planning() if cluster.dry_run else nullcontext():
            plan = make_plan(check_devices(device, client))
        if cluster.dry_run:
            return plan
        runs, builds = plan.unfinished_runs(), plan.builds()
        _announce(plan)
        for job, order in plan.runs.items():
            assert job.run is not None
            for marker in plan.markers.get(job, ()):
                job.run.enter_search(marker.name)
            if job in plan.names:
                plan.names[job].write(job.run)
            if job not in runs and not job.is_recorded:
                job.write_order(order)
                job.end(JobState.FINISHED)
        if runs:
            workers = cluster.workers and min(cluster.workers, len(runs))
            client = client or stack.enter_context(cluster_client(None, workers, device))
            submit(client, builds | runs, plan.out, detach=cluster.detach)
        return plan


def _announce(plan: Plan) -> None:
    for path, needed in plan.caches.items():
        if not needed.build:
            log.info(f"Using the cache {path}")
        elif plan.will_build(path):
            log.info(f"To build: the cache {path}, {decimal(needed.size)}")
    finished = len(plan.runs) - len(plan.unfinished_runs())
    log.info(f"{counted(len(plan.runs), 'run')}, {finished:,} of them finished already.")
