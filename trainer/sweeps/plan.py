"""From a sweep to its jobs. Every setting is checked here, and nothing is written."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from featcache.cache.format.identity import digest
from featcache.datasets.catalogue import DIGITS, bare, benchmark_named
from featcache.datasets.sources import absolute, find_dataset
from featcache.errors import SettingsError
from featcache.settings import several
from trainer.config.memo import Memo
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.config.spec import RunSpec
from trainer.data.splits import ALL_DOMAINS
from trainer.jobs.job import Job
from trainer.runs.folder import Record, RunError
from trainer.runs.search import Entry
from trainer.sweeps.caches import NeededCache, choose_caches, wish
from trainer.sweeps.defaults import completed
from trainer.sweeps.definition import EACH_DOMAIN, Sweep
from trainer.sweeps.draws import draws_of, setup_key, under_rule, validators_of
from trainer.sweeps.rows import Row, fitted

NativePrecision = Callable[[], str]


@dataclass
class Plan:
    out: Path
    device: str
    runs: dict[Job, Record] = field(default_factory=dict)  # each job's order
    caches: dict[Path, NeededCache] = field(default_factory=dict)
    entries: dict[Job, set[Entry]] = field(default_factory=dict)  # in searches under a rule

    def add(
        self,
        specs: list[RunSpec],
        needed: Mapping[str, NeededCache],
        notes: Record,
        entry: Entry | None = None,
    ) -> None:
        """A job for each run, unless an earlier row came to the same. `needed` is by setting."""
        paths = {name: absolute(its.cache.path) for name, its in needed.items()}
        for name, path in paths.items():
            self.caches.setdefault(path, needed[name])
        builds = [it.name for it in self.caches if it in paths.values() and self.caches[it].build]
        settings = {"device": self.device} | {name: str(path) for name, path in paths.items()}
        for spec in specs:
            order = {
                "heading": spec.heading(),
                "settings": spec.given | settings | spec.own_settings,
                "makes": str(spec.folder.path),
                "needs": builds[-1] if builds else None,
                "builds": builds,
            }
            job = Job.training(spec.folder)
            self.runs.setdefault(job, order | notes)
            if entry:
                self.entries.setdefault(job, set()).add(entry)

    def unfinished_runs(self) -> dict[Job, Record]:
        return {job: order for job, order in self.runs.items() if not _is_finished(job)}

    def builds(self) -> dict[Job, Record]:
        """Of the caches that are missing, those that an unfinished run reads.

        A job waits for one other. So builds that some run needs two of wait for each other in turn.
        """
        wanted = [order["builds"] for order in self.unfinished_runs().values()]
        names = {name for its in wanted for name in its}
        in_turn = {name for its in wanted if len(its) > 1 for name in its}
        orders, before = {}, None
        for path, needed in self.caches.items():
            if needed.build and path.name in names:
                orders[Job.building(self.out, path)] = {
                    "settings": needed.build.as_mapping() | {"device": self.device},
                    "makes": str(path),
                    "needs": before if path.name in in_turn else None,
                }
                before = path.name if path.name in in_turn else before
        return orders

    def will_build(self, cache: Path) -> bool:
        return Job.building(self.out, cache) in self.builds()


def plan_sweep(sweep: Sweep, native_precision: NativePrecision) -> Plan:
    plan = Plan(absolute(sweep.out), sweep.device)

    def portable(row: Row) -> Row:
        return dataclasses.replace(row, settings=_portable(row.settings, native_precision))

    rows = [portable(row) for row in fitted(completed(sweep.combinations))]
    if any(row.settings.protocol == ALL_DOMAINS for row in rows):
        raise SettingsError(f"--protocol {ALL_DOMAINS} has no test to compare. Use `dccl train`.")
    # For each row, the rows that ask for its caches, by the setting that will name each.
    readers = [
        ({"cache": row} if row.settings.takes_cache else {})
        | ({"teacher": portable(row.teacher)} if row.teacher else {})
        for row in rows
    ]
    caches = choose_caches([it for its in readers for it in its.values()], _earlier(plan.out))
    memo, resolved = Memo(), []
    for row, its in zip(rows, readers, strict=True):
        wishes = {name: wish(reader) for name, reader in its.items()}
        needed = {name: caches[key] for name, key in wishes.items()}
        notes = {"cache_wish": None} | {f"{name}_wish": key for name, key in wishes.items()}
        resolver = _Resolver(needed, notes | {"is_named": row.is_named}, memo)
        for settings in _for_each_source(under_rule(row.settings, sweep.rule), resolver):
            variant = dataclasses.replace(row, settings=settings)
            resolved.append((variant, resolver, resolver(settings)))
    rivals: dict[str, dict[str, None]] = {}  # the setups that run on each set of images
    for *_, (spec, *_) in resolved if sweep.rule else ():
        rivals.setdefault(spec.images_hash, {})[setup_key(spec)] = None
    for row, resolver, specs in resolved:
        if sweep.rule is None:
            resolver.add(plan, specs, row.label)
            continue
        if sweep.draws:
            entered = list(draws_of(row, specs, sweep.rule, sweep.draws, resolver))
        else:
            setups = list(rivals[specs[0].images_hash])
            number = setups.index(setup_key(specs[0]))
            entered = [(Entry(digest(setups)[:10], sweep.rule, number, is_drawn=False), specs)]
        for entry, runs in entered:
            label = row.label + f", draw {entry.number}" * bool(entry.is_drawn and entry.number)
            resolver.add(plan, runs, label, entry)
            validators = validators_of(runs, sweep.rule, resolver)
            resolver.add(plan, validators, label, entry._replace(only_validates=True))
    return plan


@dataclass(frozen=True)
class _Resolver:
    """For the runs that read one row's caches."""

    needed: dict[str, NeededCache]
    notes: Record
    memo: Memo

    def __call__(self, settings: TrainSettings) -> list[RunSpec]:
        cache, teacher = (self.needed.get(name) for name in ("cache", "teacher"))
        if teacher:
            settings = dataclasses.replace(settings, teacher=absolute(teacher.cache.path))
        return resolve(
            settings, cache.cache if cache else None, self.memo, teacher.cache if teacher else None
        )

    def add(self, plan: Plan, specs: list[RunSpec], label: str, entry: Entry | None = None) -> None:
        plan.add(specs, self.needed, {"label": label} | self.notes, entry)


def _for_each_source(settings: TrainSettings, resolver: _Resolver) -> list[TrainSettings]:
    if several(settings.train_domain) != (EACH_DOMAIN,):
        return [settings]
    specs = resolver(dataclasses.replace(settings, train_domain=None))
    sources = sorted({name for spec in specs for name in spec.split.sources})
    return [dataclasses.replace(settings, train_domain=name) for name in sources]


def plan_training(settings: TrainSettings, native_precision: NativePrecision) -> Plan:
    """The runs of one `dccl train`, which builds no cache."""
    specs = resolve(_portable(settings, native_precision))
    cache = specs[0].cache
    plan = Plan(absolute(settings.out), settings.device)
    plan.add(specs, {"cache": NeededCache(cache, cache.manifest.size)} if cache else {}, {})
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
            for name in ("cache", "teacher"):
                if key := order.get(f"{name}_wish"):
                    chosen[key] = Path(order["settings"][name])
    return chosen


def _is_finished(job: Job) -> bool:
    return job.run is not None and job.run.is_finished
