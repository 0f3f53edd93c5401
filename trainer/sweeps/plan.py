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
from featcache.hashing import digest
from featcache.settings import several
from trainer.config.memo import Memo
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.config.spec import RunSpec
from trainer.config.teacher import is_backbone_name
from trainer.data.splits import ALL_DOMAINS
from trainer.jobs.job import Job
from trainer.jobs.order import JobOrder
from trainer.runs.copies import SweepFile
from trainer.runs.folder import RunError
from trainer.runs.row_name import RowName
from trainer.runs.search import DOMAINBED_RULES, SearchMarker, SelectionRule
from trainer.sweeps.caches import NeededCache, choose_caches, request_key
from trainer.sweeps.defaults import completed
from trainer.sweeps.definition import EACH_DOMAIN, Sweep
from trainer.sweeps.draws import draws_of, setup_key, under_rule, validators_of
from trainer.sweeps.rows import SweepRow, fitted, picked_rows

NativePrecision = Callable[[], str]


@dataclass(frozen=True)
class _RowCaches:
    """The caches that one row reads, by the setting that names each: `cache` or `teacher`."""

    needed: dict[str, NeededCache]
    requests: dict[str, str] = field(default_factory=dict)  # their keys
    memo: Memo = field(default_factory=Memo)

    def resolve(self, settings: TrainSettings) -> list[RunSpec]:
        cache, teacher = self.needed.get("cache"), self.needed.get("teacher")
        if teacher:
            settings = dataclasses.replace(settings, teacher=absolute(teacher.cache.path))
        return resolve(
            settings, cache.cache if cache else None, self.memo, teacher.cache if teacher else None
        )


@dataclass(frozen=True)
class _ResolvedRow:
    row: SweepRow
    caches: _RowCaches
    specs: list[RunSpec]


@dataclass
class Plan:
    out: Path
    device: str
    rule: SelectionRule | None = None  # if it is a search
    runs: dict[Job, JobOrder] = field(default_factory=dict)
    caches: dict[Path, NeededCache] = field(default_factory=dict)
    markers: dict[Job, set[SearchMarker]] = field(default_factory=dict)
    names: dict[Job, RowName] = field(default_factory=dict)
    is_ordered: bool = False  # by `--rows`
    sweep_file: SweepFile | None = None

    def add(
        self,
        specs: list[RunSpec],
        caches: _RowCaches,
        label: str | None = None,
        name: RowName | None = None,
    ) -> None:
        """A job for each run, unless an earlier row came to the same. The first name counts."""
        paths = {key: absolute(needed.cache.path) for key, needed in caches.needed.items()}
        for key, path in paths.items():
            self.caches.setdefault(path, caches.needed[key])
        builds = tuple(
            path.name
            for path, needed in self.caches.items()
            if needed.build and path in paths.values()
        )
        settings = {"device": self.device} | {key: str(path) for key, path in paths.items()}
        for spec in specs:
            order = JobOrder(
                settings=spec.given | settings | spec.own_settings,
                output=spec.folder.path,
                needs=builds[-1] if builds else None,
                record=spec.record(),
                builds=builds,
                label=label,
                is_named=name is not None,
                cache_request=caches.requests.get("cache"),
                teacher_request=caches.requests.get("teacher"),
                sweep_file=self.sweep_file,
            )
            job = Job.training(spec.folder)
            if name and job not in self.names:
                self.runs[job], self.names[job] = order, name
            self.runs.setdefault(job, order)

    def mark(self, specs: list[RunSpec], marker: SearchMarker) -> None:
        for spec in specs:
            self.markers.setdefault(Job.training(spec.folder), set()).add(marker)

    def unfinished_runs(self) -> dict[Job, JobOrder]:
        return {job: order for job, order in self.runs.items() if not _is_finished(job)}

    def builds(self) -> dict[Job, JobOrder]:
        """Of the caches that are missing, those that an unfinished run reads.

        A job waits for one other. So builds that some run needs two of wait for each other in turn.
        """
        unfinished = self.unfinished_runs().values()
        wanted = {name for order in unfinished for name in order.builds}
        in_turn = {name for order in unfinished if len(order.builds) > 1 for name in order.builds}
        orders, previous = {}, None
        for path, needed in self.caches.items():
            if needed.build and path.name in wanted:
                orders[Job.building(self.out, path)] = JobOrder(
                    settings=needed.build.as_mapping() | {"device": self.device},
                    output=path,
                    needs=previous if path.name in in_turn else None,
                )
                if path.name in in_turn:
                    previous = path.name
        return orders

    def will_build(self, cache: Path) -> bool:
        return Job.building(self.out, cache) in self.builds()


def plan_sweep(sweep: Sweep, native_precision: NativePrecision) -> Plan:
    rule = SelectionRule.MEAN_VALIDATION if sweep.choose else sweep.rule
    plan = Plan(
        absolute(sweep.out), sweep.device, rule, is_ordered=bool(sweep.rows), sweep_file=sweep.file
    )
    resolved = _resolve_rows(sweep, native_precision)
    if rule and rule in DOMAINBED_RULES:
        _add_domainbed_searches(plan, resolved, rule, sweep.draws)
        return plan
    for entry in resolved:
        plan.add(entry.specs, entry.caches, entry.row.label, entry.row.name)
    if rule:
        marker = SearchMarker(digest(sorted(job.name for job in plan.runs))[:10], rule)
        plan.markers = {job: {marker} for job in plan.runs}
    return plan


def _resolve_rows(sweep: Sweep, native_precision: NativePrecision) -> list[_ResolvedRow]:
    def portable(row: SweepRow) -> SweepRow:
        return dataclasses.replace(row, settings=_portable(row.settings, native_precision))

    def cache_readers(row: SweepRow) -> dict[str, SweepRow]:
        """The rows that ask for its caches, by the setting that will name each."""
        readers = {"cache": row} if row.settings.takes_cache else {}
        if row.teacher:
            readers["teacher"] = portable(row.teacher)
        return readers

    # All rows settle the defaults, so that a picked one has the runs that it has among them.
    rows = [portable(row) for row in picked_rows(fitted(completed(sweep.combinations)), sweep.rows)]
    readers = [cache_readers(row) for row in rows]
    every_reader = [reader for of_row in readers for reader in of_row.values()]
    chosen = choose_caches(every_reader, _earlier_caches(absolute(sweep.out)))
    memo, resolved = Memo(), []
    for row, of_row in zip(rows, readers, strict=True):
        requests = {name: request_key(reader) for name, reader in of_row.items()}
        caches = _RowCaches({name: chosen[key] for name, key in requests.items()}, requests, memo)
        for settings in _for_each_source(under_rule(row.settings, sweep.rule), caches):
            variant = dataclasses.replace(row, settings=settings)
            resolved.append(_ResolvedRow(variant, caches, caches.resolve(settings)))
    # Also the default of one site with training and validation folders.
    if any(not len(spec.split.test) for entry in resolved for spec in entry.specs):
        raise SettingsError(f"--protocol {ALL_DOMAINS} has no test to compare. Use `dccl train`.")
    return resolved


def _add_domainbed_searches(
    plan: Plan, resolved: list[_ResolvedRow], rule: SelectionRule, draws: int | None
) -> None:
    """With `draws` each row has a search of its own. Without, rows on the same images compete."""
    setups: dict[str, list[str]] = {}
    for entry in resolved:
        rivals = setups.setdefault(entry.specs[0].images_hash, [])
        key = setup_key(entry.specs[0])
        if key not in rivals:
            rivals.append(key)
    for entry in resolved:
        row, caches, first = entry.row, entry.caches, entry.specs[0]
        if draws:
            candidates = list(draws_of(row, entry.specs, rule, draws, caches.resolve))
        else:
            rivals = setups[first.images_hash]
            marker = SearchMarker(digest(rivals)[:10], rule, rivals.index(setup_key(first)))
            candidates = [(marker, entry.specs)]
        for marker, specs in candidates:
            label = f"{row.label}, draw {marker.number}" if draws and marker.number else row.label
            validators = validators_of(specs, rule, caches.resolve)
            plan.add(specs + validators, caches, label, row.name)
            plan.mark(specs, marker)
            plan.mark(validators, marker._replace(only_validates=True))


def _for_each_source(settings: TrainSettings, caches: _RowCaches) -> list[TrainSettings]:
    if several(settings.train_domain) != (EACH_DOMAIN,):
        return [settings]
    specs = caches.resolve(dataclasses.replace(settings, train_domain=None))
    sources = sorted({name for spec in specs for name in spec.split.sources})
    return [dataclasses.replace(settings, train_domain=name) for name in sources]


def plan_training(settings: TrainSettings, native_precision: NativePrecision) -> Plan:
    """The runs of one `dccl train`, which builds no cache."""
    specs = resolve(_portable(settings, native_precision))
    cache = specs[0].cache
    plan = Plan(absolute(settings.out), settings.device)
    needed = {"cache": NeededCache(cache, cache.manifest.size)} if cache else {}
    plan.add(specs, _RowCaches(needed))
    return plan


def _portable(settings: TrainSettings, native_precision: NativePrecision) -> TrainSettings:
    """Settings that mean the same in any working folder and on any machine. Planning needs no
    GPU; `Plan` gives each job its device."""
    changes: dict[str, Any] = {
        name: absolute(value) for name, value in vars(settings).items() if isinstance(value, Path)
    }
    if settings.teacher and is_backbone_name(settings.teacher):
        del changes["teacher"]
    found = find_dataset(settings.dataset, settings.data_dir) if settings.dataset else None
    if settings.dataset and found:
        # A known name stays, since it names the runs too.
        is_known = benchmark_named(settings.dataset) or bare(settings.dataset) == bare(DIGITS)
        changes |= {"data_dir": found.parent} if is_known else {"dataset": str(found)}
    if settings.algorithm and settings.algorithm.endswith(".py"):
        changes["algorithm"] = str(absolute(settings.algorithm))
    if settings.precision == "auto":
        changes["precision"] = native_precision()
    return dataclasses.replace(settings, **changes, device="cpu")


def _earlier_caches(out: Path) -> dict[str, Path]:
    chosen: dict[str, Path] = {}
    for job in Job.all_in(out):
        with suppress(RunError):
            chosen |= job.read_order().chosen_caches
    return chosen


def _is_finished(job: Job) -> bool:
    return job.run is not None and job.run.is_finished
