"""What a run takes from a cache of tokens: its blocks, its views, and a method that suits them."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from featcache.backbones.patches import free_patches
from featcache.cache.reader import Cache
from featcache.cache.request import CacheRequest, imposed
from featcache.cache.select import select_cache
from featcache.errors import CacheError, SettingsError
from featcache.settings import flag
from trainer.config.memo import Memo
from trainer.config.networks import Networks
from trainer.config.objective import Objective, resolve_objective
from trainer.config.settings import TrainSettings, is_probe

log = logging.getLogger(__name__)

_OF_ONE_VIEW = "swad"
_DROPPED_SHARE = 0.5
_FEWEST_PATCHES = 196  # to drop any by default: 224 px in patches of 16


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
    if not (cache and cache.identity.views and has_tokens_for(cache, settings)):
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


def with_dropping_method(settings: TrainSettings) -> TrainSettings:
    """DCCL, the default, could not take --drop-patches."""
    if not settings.drop_patches or settings.algorithm or settings.options:
        return settings
    log.info(f"The method is {_OF_ONE_VIEW}: DCCL needs every patch.")
    return dataclasses.replace(settings, algorithm=_OF_ONE_VIEW)


def with_plain_tokens(
    settings: TrainSettings, objective: Objective, networks: Networks, memo: Memo
) -> TrainSettings:
    """The plain images' tokens can take no jitter, so dropping patches is their augmentation."""
    if objective.recipe.drop_patches:
        _check_can_drop(objective, networks)
    if networks.stored_views != 0 or objective.needs.anchors:
        return settings
    unjittered = dataclasses.replace(settings, augment=None)
    # A record or a job may spell out the method's own, and `none` is true of these tokens.
    if settings.augment not in (None, "none", resolve_objective(unjittered).recipe.augment):
        memo.warn(
            f"--augment {settings.augment} is left out: this cache has only the plain images' "
            "tokens. For jitter, build one with --views 4."
        )
        settings = unjittered
    if settings.drop_patches is None and "drop_patches" not in objective.method.recipe_defaults:
        patches = free_patches(networks.for_checks)
        if patches and patches.total >= _FEWEST_PATCHES:
            return dataclasses.replace(settings, drop_patches=_DROPPED_SHARE)
    return settings


def _check_can_drop(objective: Objective, networks: Networks) -> None:
    if not networks.reads_tokens:
        reason = "it acts on stored tokens, and this run reads none"
    elif objective.needs.anchors:
        reason = "the method's anchors are of whole images"
    elif free_patches(networks.for_checks) is None:
        reason = f"it takes a plain ViT, and {networks.for_checks.name} needs every position"
    else:
        return
    raise SettingsError(f"--drop-patches must be 0: {reason}.")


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
