"""From a sweep to its jobs. Every setting is checked here, and nothing is written."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from featcache.datasets.catalogue import DIGITS, bare, benchmark_named
from featcache.datasets.sources import absolute, find_dataset
from featcache.errors import SettingsError
from trainer.config.memo import Memo
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.config.spec import RunSpec
from trainer.data.splits import ALL_DOMAINS
from trainer.jobs.job import Job
from trainer.runs.folder import Record, RunError
from trainer.sweeps.caches import NeededCache, choose_caches, wish
from trainer.sweeps.defaults import completed
from trainer.sweeps.definition import Sweep
from trainer.sweeps.rows import fitted

NativePrecision = Callable[[], str]


@dataclass
class Plan:
    out: Path
    device: str
    runs: dict[Job, Record] = field(default_factory=dict)  # each job's order
    caches: dict[Path, NeededCache] = field(default_factory=dict)

    def add(self, specs: list[RunSpec], needed: NeededCache | None, notes: Record) -> None:
        """A job for each run, unless an earlier row came to the same."""
        settings = specs[0].given | {"device": self.device}
        build = None
        if needed:
            path = absolute(needed.cache.path)
            self.caches.setdefault(path, needed)
            settings["cache"] = str(path)
            build = Job.building(self.out, path).name if needed.build else None
        for spec in specs:
            order = {
                "heading": spec.heading(),
                "settings": settings | {"test_domain": spec.test_domain},
                "makes": str(spec.folder.path),
                "needs": build,
            }
            self.runs.setdefault(Job.training(spec.folder), order | notes)

    def unfinished_runs(self) -> dict[Job, Record]:
        return {job: order for job, order in self.runs.items() if not _is_finished(job)}

    def builds(self) -> dict[Job, Record]:
        """Of the caches that are missing, those that an unfinished run reads."""
        return {
            Job.building(self.out, path): {
                "settings": needed.build.as_mapping() | {"device": self.device},
                "makes": str(path),
            }
            for path, needed in self.caches.items()
            if needed.build and self.will_build(path)
        }

    def will_build(self, cache: Path) -> bool:
        return any(order["needs"] == cache.name for order in self.unfinished_runs().values())


def plan_sweep(sweep: Sweep, native_precision: NativePrecision) -> Plan:
    plan = Plan(absolute(sweep.out), sweep.device)
    rows = [
        dataclasses.replace(row, settings=_portable(row.settings, native_precision))
        for row in fitted(completed(sweep.combinations))
    ]
    if any(row.settings.protocol == ALL_DOMAINS for row in rows):
        raise SettingsError(f"--protocol {ALL_DOMAINS} has no test to compare. Use `dccl train`.")
    caches = choose_caches([row for row in rows if row.settings.takes_cache], _earlier(plan.out))
    memo = Memo()
    for row in rows:
        key = wish(row) if row.settings.takes_cache else None
        needed = caches[key] if key else None
        specs = resolve(row.settings, needed.cache if needed else None, memo)
        plan.add(specs, needed, {"label": row.label, "cache_wish": key})
    return plan


def plan_training(settings: TrainSettings, native_precision: NativePrecision) -> Plan:
    """The runs of one `dccl train`, which builds no cache."""
    specs = resolve(_portable(settings, native_precision))
    cache = specs[0].cache
    plan = Plan(absolute(settings.out), settings.device)
    plan.add(specs, NeededCache(cache, cache.manifest.size) if cache else None, {})
    return plan


def _portable(settings: TrainSettings, native_precision: NativePrecision) -> TrainSettings:
    """Settings that mean the same in any working folder and on any machine. Planning needs no
    GPU; `Plan` gives each job its device."""
    changes: dict[str, Any] = {
        name: absolute(value) for name, value in vars(settings).items() if isinstance(value, Path)
    }
    if settings.dataset and (found := find_dataset(settings.dataset, settings.data_dir)):
        # A known name stays, since it names the runs too.
        is_known = benchmark_named(settings.dataset) or bare(settings.dataset) == bare(DIGITS)
        changes |= {"data_dir": found.parent} if is_known else {"dataset": str(found)}
    if settings.algorithm and settings.algorithm.endswith(".py"):
        changes["algorithm"] = str(absolute(settings.algorithm))
    if settings.precision == "auto":
        changes["precision"] = native_precision()
    return dataclasses.replace(settings, **changes, device="cpu")


def _earlier(out: Path) -> dict[str, Path]:
    chosen = {}
    for job in Job.all_in(out):
        with suppress(RunError):
            order = job.read_order()
            if key := order.get("cache_wish"):
                chosen[key] = Path(order["settings"]["cache"])
    return chosen


def _is_finished(job: Job) -> bool:
    return job.run is not None and job.run.is_finished
