"""What a run takes from a cache of tokens: its blocks, its views, and a method that suits them."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from featcache.cache.reader import Cache
from featcache.cache.request import CacheRequest, imposed
from featcache.cache.select import select_cache
from featcache.errors import CacheError, SettingsError
from featcache.settings import flag
from trainer.config.objective import resolve_objective
from trainer.config.settings import TrainSettings, is_probe

log = logging.getLogger(__name__)

_OF_ONE_VIEW = "swad"


def may_take_tokens(values: Mapping[str, Any]) -> bool:
    """With --anchor-backbone the cache is of that other network."""
    return not (is_probe(values) or values.get("anchor_backbone"))


def has_tokens_for(cache: Cache, settings: TrainSettings) -> bool:
    last = cache.identity.tune_last
    is_asked = last is not None and settings.tune_last in (None, last)
    return is_asked and may_take_tokens(settings.as_mapping())


def with_its_cache(
    settings: TrainSettings, request_of: Callable[[TrainSettings], CacheRequest]
) -> tuple[TrainSettings, Cache]:
    """The cache that the run takes, and the settings with what that decides."""
    request = request_of(settings)
    try:
        cache = select_cache(request, settings.cache)
    except CacheError:
        # A cache of tokens may yet fit, once the method and the jitter are left to it.
        if not (found := _any_with_tokens(settings, request)):
            raise
        settings = like_the_tokens(_with_fitting_method(settings, found), found)
        request = request_of(settings)
        if request.augment and not found.identity.views:
            raise too_few_views(found, settings.algorithm or "dccl", "anchors") from None
        cache = select_cache(request, settings.cache, earlier=found.path)
    settings = _with_fitting_method(settings, cache)
    return dataclasses.replace(settings, **imposed(cache.identity, request.unsaid)), cache


def like_the_tokens(settings: TrainSettings, cache: Cache | None) -> TrainSettings:
    """Stored tokens have the jitter and the flips of their build, and the run's record says so."""
    if not (cache and has_tokens_for(cache, settings)):
        return settings
    if not cache.identity.views:
        _refuse_jitter(settings, cache)
        return settings
    stored = {"augment": cache.identity.augment, "flip": cache.identity.flip}
    for name, value in stored.items():
        if getattr(settings, name) not in (None, value):
            built = (
                f"{flag(name)} {value}" if name == "augment" else f"--{'' if value else 'no-'}flip"
            )
            raise SettingsError(
                f"The tokens in {cache.path} are of views made with {built}, and cannot be "
                f"augmented anew. Leave {flag(name)} out, or build a cache with yours."
            )
    return dataclasses.replace(settings, augment=cache.identity.augment, flip=cache.identity.flip)


def _refuse_jitter(settings: TrainSettings, cache: Cache) -> None:
    """The method's own passes, since a run's record and a sweep's job may spell it out."""
    usual = resolve_objective(dataclasses.replace(settings, augment=None), cache.index.benchmark)
    if settings.augment not in (None, "none", usual.recipe.augment):
        raise SettingsError(
            f"--augment {settings.augment} would have no effect: the tokens in {cache.path} are "
            "of the plain images alone. Leave it out, or build the cache with it and --views 4."
        )


def too_few_views(cache: Cache, method: str, needed: str) -> SettingsError:
    return SettingsError(
        f"{method} needs {needed}, and the tokens in {cache.path} were stored with --views "
        f"{cache.identity.views}. Build the cache with more, such as --views 4, or take a method "
        f"of one view, such as --algorithm {_OF_ONE_VIEW}."
    )


def _any_with_tokens(settings: TrainSettings, request: CacheRequest) -> Cache | None:
    without_anchors = dataclasses.replace(request, augment=None, flip=None, needs_probes=False)
    with suppress(CacheError):
        cache = select_cache(without_anchors, settings.cache)
        return cache if has_tokens_for(cache, settings) else None
    return None


def _with_fitting_method(settings: TrainSettings, cache: Cache) -> TrainSettings:
    """An option of DCCL's asks for DCCL, as its name does."""
    views, is_unsaid = cache.identity.views, not (settings.algorithm or settings.options)
    if not (is_unsaid and views < 2 and has_tokens_for(cache, settings)):
        return settings
    log.info(
        f"The method is {_OF_ONE_VIEW}: DCCL needs two views of an image, and this cache was made "
        f"with --views {views}."
    )
    return dataclasses.replace(settings, algorithm=_OF_ONE_VIEW)
