"""The caches that a sweep's rows read: those that exist and fit, and those to build."""

import dataclasses
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from featcache.backbones.description import full_name
from featcache.backbones.sources import stored_name
from featcache.cache.build.plan import BuildPlan, plan_build, plan_cache
from featcache.cache.reader import Cache
from featcache.cache.request import RESTRAINTS, CacheRequest
from featcache.cache.select import SeveralCachesError, select_cache
from featcache.errors import CacheError, SettingsError
from featcache.hashing import digest
from featcache.settings import BuildSettings
from trainer.config.objective import resolve_objective
from trainer.config.resolver import cache_request
from trainer.config.tokens import may_take_tokens
from trainer.sweeps.rows import SweepRow

_NEUTRAL = [("flip", None), ("flip", True), ("views", None)]  # left out of a request's key


@dataclass(frozen=True)
class NeededCache:
    cache: Cache
    size: int
    build: BuildSettings | None = None  # None if it is there


def request_key(row: SweepRow) -> str:
    """The same for rows that ask the same of a cache. Jobs store it, so it must not change."""
    request = {
        name: str(value)
        for name, value in _request(row).settings.items()
        if (name, value) not in _NEUTRAL
    }
    return digest([request, row.cache_settings, str(row.settings.cache)])[:16]


def choose_caches(rows: list[SweepRow], earlier: dict[str, Path]) -> dict[str, NeededCache]:
    """By `request_key`. `earlier` is what sweeps into this folder chose."""
    chosen: dict[str, NeededCache] = {}
    by_images: dict[Hashable, NeededCache] = {}
    plans: dict[BuildSettings, BuildPlan] = {}
    with_gt = {request_key(row) for row in rows if _request(row).needs_probes}
    fewest_views: dict[str, int] = {}
    for row in rows:
        key = request_key(row)
        fewest_views[key] = max(_fewest_views(row), fewest_views.get(key, 0))
    # A row that reads only pixels, or only embeddings, comes later and shares another's cache.
    for row in sorted(rows, key=lambda row: (_request(row).views == 0, not _request(row).augment)):
        key = request_key(row)
        if key in chosen:
            continue
        request = dataclasses.replace(_request(row), needs_probes=False)
        strict = dataclasses.replace(
            request, needs_probes=key in with_gt, views=fewest_views[key] or request.views
        )
        chosen[key] = (
            _existing(row, strict, earlier.get(key))
            or by_images.get(_sharing_key(row, request))
            or _to_build(row, request, plans)
        )
        any_views = dataclasses.replace(request, augment=None, flip=None)
        by_images.setdefault(_sharing_key(row, any_views), chosen[key])
        of_a_probe = dataclasses.replace(any_views, views=0, tune_last=None)
        by_images.setdefault(_sharing_key(row, of_a_probe), chosen[key])
    return chosen


def _sharing_key(row: SweepRow, request: CacheRequest) -> Hashable:
    """How views are stored matters to every row that trains on their tokens."""
    return request, frozenset(row.cache_settings.items() if request.tune_last else ())


def _fewest_views(row: SweepRow) -> int:
    """That a cache must store the tokens of. The plain image's serve a method of one view."""
    views = resolve_objective(row.settings).needs.views
    is_open = _request(row).tune_last and "views" not in row.cache_settings
    return views if is_open and views > 1 else 0


def _request(row: SweepRow) -> CacheRequest:
    """It leaves nothing to the cache: `completed` has settled that for all rows."""
    request = cache_request(row.settings)
    if request.tune_last and not request.augment and row.cache_settings.get("views") != 0:
        # Even without anchors, a row trains on the stored views.
        request = dataclasses.replace(request, augment=row.settings.augment, flip=row.settings.flip)
    backbone = request.backbone and full_name(request.backbone)
    return dataclasses.replace(request, backbone=backbone, unsaid=(), of_views=())


def _existing(row: SweepRow, request: CacheRequest, earlier: Path | None) -> NeededCache | None:
    # All rows of a sweep take the same weights, which are settled by now.
    stored = row.cache_settings | ({} if request.weights else {"weights_file": None})
    if may_take_tokens(row.settings.as_mapping()):
        # A job would take other tokens for its default, or run the frozen blocks live beside them.
        stored["tune_last"] = request.tune_last
    if request.backbone:
        # And the same network, be their caches old, yet to be built or none.
        with suppress(SettingsError):  # a probe on a cache needs no config.json
            stored["backbone"] = stored_name(request.backbone)
    try:
        cache = select_cache(request, row.settings.cache, stored=stored, earlier=earlier)
    except SeveralCachesError as error:
        raise CacheError(
            f"{error} A sweep also takes --views, --probes and --view-seed."
        ) from error
    except CacheError:  # none fits, or one is stale, dark, unfinished or damaged
        if row.settings.cache:
            raise
        return None
    return NeededCache(cache, cache.manifest.size)


def _to_build(
    row: SweepRow, request: CacheRequest, plans: dict[BuildSettings, BuildPlan]
) -> NeededCache:
    """`plans` spares reading every image again for a cache that differs only in its jitter."""
    if row.cache_settings.keys() & {"probes", "view_seed"}:  # these say how to store views
        request = dataclasses.replace(request, views=None)
    # A later command reads these off the cache, even if this row takes only its pixels.
    restraints = {
        name: value for name, value in RESTRAINTS.items() if getattr(row.settings, name) == value
    }
    settings = BuildSettings(
        **request.settings | restraints | row.cache_settings,
        skip_unreadable=row.settings.skip_unreadable,
        device=row.settings.device,
        precision=row.settings.precision,
    )
    any_jitter = dataclasses.replace(settings, augment=None)
    if settings.augment and any_jitter in plans:
        other = plans[any_jitter]
        identity = dataclasses.replace(other.manifest.identity, augment=settings.augment)
        plan = plan_cache(settings, other.index, identity, other.manifest.shapes)
    else:
        plan = plans[any_jitter] = plan_build(settings)
    cache = Cache(plan.folder, plan.manifest)
    cache.index = plan.index
    return NeededCache(cache, plan.size, settings)
