"""Which cache a run takes: the one named, or the one that fits what was asked for."""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from featcache.backbones.description import CORRECTED
from featcache.cache.format.manifest import Manifest
from featcache.cache.freshness import refuse_if_dark, source_changes, stale, warn_if_dark
from featcache.cache.library import readable_manifests, survey
from featcache.cache.newest import without_outdated
from featcache.cache.reader import Cache, finished_cache, open_cache
from featcache.cache.request import (
    NO_VIEWS,
    RESTRAINTS,
    CacheRequest,
    gives_tokens,
    imposed,
    is_of_dataset,
    misfits_of,
    unlike,
)
from featcache.datasets.index import Listing
from featcache.datasets.levels import heeds_min_is_white
from featcache.errors import CacheError, first_few
from featcache.text import some

log = logging.getLogger(__name__)


class SeveralCachesError(CacheError):
    """Caches that would give different results all fit."""


def least_imposing(caches: Sequence[Cache], unsaid: Collection[str]) -> list[Cache]:
    """Those that impose only what all of them do: a default stays while any cache has it."""
    each = [imposed(cache.identity, unsaid).keys() for cache in caches]
    least = [
        cache
        for cache, names in zip(caches, each, strict=True)
        if all(names <= other for other in each)
    ]
    if caches and not least:
        raise _several(caches, "Choose with --augment and --flip or --no-flip")
    return least


def _several(caches: Sequence[Cache], remedy: str) -> SeveralCachesError:
    return SeveralCachesError(
        f"Several caches fit this run:\n{first_few([_line(cache) for cache in caches])}\n"
        f"{remedy}, or name one with --cache PATH."
    )


def named_cache(path: Path, request: CacheRequest) -> Cache:
    cache = open_cache(path)
    problems = misfits_of(cache.manifest, request)
    if request.listing is None and not is_of_dataset(cache.manifest, request):
        problems.append(f"it is of {cache.manifest.origin.name}, not {request.dataset}")
    if problems:
        raise CacheError(
            f"The cache {path} does not fit this run: {'; '.join(problems)}. "
            "Change the flags, or build one that does:\n"
            f"  {_build_command(request, [cache.manifest])}"
        )
    if differences := source_changes(cache, request.listing):
        raise stale(cache, differences, request.listing)
    warn_if_dark(cache := at_its_source(cache, request.listing))
    return cache


def select_cache(
    request: CacheRequest,
    named: Path | None = None,
    *,
    stored: Mapping[str, Any] | None = None,
    earlier: Path | None = None,
) -> Cache:
    """The cache named, or the one that fits. `stored` narrows the choice by how a cache was built.

    `earlier` wins if it fits: a cache is part of its runs' names, so taking one that has been built
    since would start them all over.
    """
    if named:
        return named_cache(named, request)
    fitting, refusals, misfits = _sort_out(request, stored or {})
    fitting = [cache for cache in fitting if cache.path == earlier] or fitting
    if not fitting:
        if refusals:
            raise refusals[0]
        command = _build_command(request, readable_manifests(request.cache_dir).values())
        raise CacheError(
            f"No cache in {request.cache_dir} fits this run."
            + (f"\n{first_few(misfits)}\n" if misfits else " ")
            + f"Build one:\n  {command}"
        )
    fitting = without_outdated(fitting)
    if request.backbone and not request.weights:
        # A bare name means the published weights, if any cache has them.
        fitting = [cache for cache in fitting if not cache.manifest.origin.weights_file] or fitting
    names = {cache.identity.backbone for cache in fitting}
    fitting = [cache for cache in fitting if cache.identity.backbone + CORRECTED not in names]
    if request.views != 0:  # the plain embeddings are the same in all caches of one subject
        fitting = _by_views(_by_tokens(fitting, request), request)
        if request.augment or len({_subject(cache) for cache in fitting}) == 1:
            fitting = least_imposing(fitting, RESTRAINTS.keys() & request.unsaid)
    if len({_kind(cache, request) for cache in fitting}) > 1:
        if (
            len({cache.identity.tune_last for cache in fitting}) > 1
            and "tune_last" in request.unsaid
        ):
            raise _several(fitting, "Narrow it with --dataset, --backbone or --tune-last")
        raise _several(fitting, "Narrow it with --dataset, --backbone or --image-size")
    best, *others = sorted(fitting, key=lambda cache: _merit(cache, request), reverse=True)
    if others:
        log.info(f"These caches fit too:\n{first_few([_line(cache) for cache in others])}")
    best.refuse_if_any(best.wrong_sizes())
    return best


def _by_tokens(caches: list[Cache], request: CacheRequest) -> list[Cache]:
    """Tokens win if they are asked for. If not, they change no run that another cache serves."""
    giving = [cache for cache in caches if gives_tokens(cache.identity, request)]
    if request.tune_last and giving:
        served = {cache.identity.images for cache in giving}
        caches = giving + [cache for cache in caches if cache.identity.images not in served]
    else:
        ordinary = {_subject(cache) for cache in caches if not cache.identity.tune_last}
        for cache in giving:
            if _subject(cache) in ordinary:
                log.info(
                    f"With --tune-last {cache.identity.tune_last}, this would take {cache.path}."
                )
        caches = [
            cache
            for cache in caches
            if not (cache.identity.tune_last and _subject(cache) in ordinary)
        ]
    # More views win. A cache without any differs in more than their number, so it goes here.
    with_views = {
        (_subject(cache), cache.identity.tune_last) for cache in caches if cache.identity.views
    }
    return [
        cache
        for cache in caches
        if cache.identity.views or (_subject(cache), cache.identity.tune_last) not in with_views
    ]


def _by_views(caches: list[Cache], request: CacheRequest) -> list[Cache]:
    """Stored tokens cannot be augmented anew. Of one network's, those that suit the flags win."""

    def is_unsuited(cache: Cache) -> bool:
        differs = any(getattr(cache.identity, name) != value for name, value in request.of_views)
        return differs and gives_tokens(cache.identity, request)

    suited = {_subject(cache) for cache in caches if not is_unsuited(cache)}
    return [cache for cache in caches if not (is_unsuited(cache) and _subject(cache) in suited)]


def _build_command(request: CacheRequest, others: Iterable[Manifest]) -> str:
    """With the restraints that all other caches of these images have."""
    each = [
        set(imposed(other.identity, request.unsaid).items())
        for other in others
        if other.identity.views and is_of_dataset(other, request)
    ]
    shared = dict(set.intersection(*each)) if each else {}
    return dataclasses.replace(request, **shared).build_command


def _sort_out(
    request: CacheRequest, stored: Mapping[str, Any]
) -> tuple[list[Cache], list[CacheError], list[str]]:
    """The caches that fit; why those that were meant cannot serve; how the others differ."""
    fitting, refusals = [], []
    misfits: list[str] = []
    datasets = set()  # of the caches that fit, or would but for a flaw
    for folder, manifest in survey(request.cache_dir).items():
        if isinstance(manifest, CacheError):
            misfits += (line.strip() for line in str(manifest).splitlines())
            continue
        is_meant = is_of_dataset(manifest, request)
        # A dataset that moved under another name is known by its content alone.
        may_have_moved = request.listing and request.listing.domains == tuple(manifest.domains)
        if not (is_meant or may_have_moved):
            misfits.append(f"{folder.name}: it is of {manifest.origin.name}")
        elif problems := unlike(manifest, stored) or misfits_of(manifest, request):
            misfits.append(f"{folder.name}: {'; '.join(problems)}")
        elif not (
            manifest.identity.views
            or request.views == 0
            or gives_tokens(manifest.identity, request)
        ):
            # It is often of a large teacher, which nobody means to tune without saying so.
            stored_for = manifest.identity.tune_last
            unless = f" or with --tune-last {stored_for}" if stored_for else ""
            misfits.append(f"{folder.name}: {NO_VIEWS}, so a run takes it only by --cache{unless}")
        elif request.needs_probes and not manifest.identity.probes and "probes" not in stored:
            datasets.add(manifest.origin.name)
            misfits.append(
                f"{folder.name}: it was made with --probes 0, which changes GT, so a run takes it "
                "only by --cache"
            )
        else:
            try:
                cache = finished_cache(folder, manifest)
                if differences := source_changes(cache, request.listing, strict=True):
                    raise stale(cache, differences, request.listing)
                fitting.append(at_its_source(cache, request.listing))
                datasets.add(manifest.origin.name)
            except CacheError as error:
                if is_meant:
                    refusals.append(error)
                else:
                    misfits.append(f"{folder.name}: it is of other images")
    fitting = _without_dark(fitting, refusals)
    served = {cache.manifest.origin.name for cache in fitting}
    if request.dataset is None and served and datasets - served:
        raise SeveralCachesError(
            f"There are caches of {some(sorted(datasets))}. Name the one to use with --dataset."
        )
    return fitting, refusals, misfits


def _without_dark(caches: list[Cache], refusals: list[CacheError]) -> list[Cache]:
    """Beside a cache whose decoding is fitted to the same images, no file need be read to tell."""
    identities = [cache.identity for cache in caches]
    refitted = {identity.images for identity in identities if "bit" in identity.decoding}
    inverted = {identity.images for identity in identities if heeds_min_is_white(identity.decoding)}
    bright = []
    for cache in caches:
        images, decoding = cache.identity.images, cache.identity.decoding
        if decoding == "viewer" and images in refitted:
            continue
        if decoding != "plain" and not heeds_min_is_white(decoding) and images in inverted:
            continue
        try:
            refuse_if_dark(cache)
            bright.append(cache)
        except CacheError as error:
            refusals.insert(0, error)
    return bright


def _subject(cache: Cache) -> object:
    identity = cache.identity
    return identity.images, identity.backbone, identity.weights, identity.image_size


def _kind(cache: Cache, request: CacheRequest) -> object:
    """Caches of one kind stand in for each other."""
    identity = dataclasses.replace(cache.identity, views=0)
    if gives_tokens(identity, request):
        return identity.hash
    if request.augment is None:
        return _subject(cache)
    return dataclasses.replace(identity, tune_last=None, cut=None, token_shape=None).hash


def _merit(cache: Cache, request: CacheRequest) -> tuple[int, bool, bool]:
    identity = cache.identity
    views = identity.views if request.augment or gives_tokens(identity, request) else 0
    return views, cache.manifest.has_pixels, not identity.tune_last


def _line(cache: Cache) -> str:
    identity = cache.identity
    tokens = f", --tune-last {identity.tune_last}" if identity.tune_last else ""
    if not identity.views:
        return f"{cache.path}: no views, {identity.precision}{tokens}"
    return (
        f"{cache.path}: {identity.augment}{'' if identity.flip else ', no flip'}, "
        f"{identity.views} views, {identity.probes} probes, {identity.precision}{tokens}"
    )


def at_its_source(cache: Cache, listing: Listing | None) -> Cache:
    """Read a moved dataset's files from their new place."""
    if listing is not None:
        cache.index = dataclasses.replace(cache.index, source=listing.source, root=listing.root)
    return cache
