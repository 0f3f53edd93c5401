"""What a sweep leaves unsaid about its images and network, taken from the caches as `--use-cache`
takes it. It is settled for all rows at once, or they could not be compared."""

import dataclasses
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from featcache.backbones.description import CORRECTED, full_name, may_mean
from featcache.backbones.sources import given_name
from featcache.cache.format.manifest import read_manifest
from featcache.cache.freshness import source_changes
from featcache.cache.library import readable_manifests
from featcache.cache.reader import Cache
from featcache.cache.request import RESTRAINTS, imposed
from featcache.cache.select import least_imposing
from featcache.datasets.sources import find_dataset
from featcache.errors import CacheError, SettingsError
from featcache.settings import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, flag
from trainer.config.resolver import unsaid_restraints
from trainer.config.settings import TrainSettings, is_probe, takes_cache
from trainer.config.start import kept_settings
from trainer.config.tokens import may_take_tokens
from trainer.methods.registry import find_method
from trainer.models.loader import load_start
from trainer.models.settings import UseSettings
from trainer.recipe import Recipe
from trainer.sweeps.definition import Combination, Values

_DEFAULTS = {"backbone": full_name(DEFAULT_BACKBONE), "image_size": DEFAULT_IMAGE_SIZE}
_PLACES = ("dataset", "data_dir", "cache_dir", "cache")


def completed(combinations: list[Combination]) -> list[Combination]:
    every = [combination.values for combination in combinations]
    if not any(map(takes_cache, every)):
        return combinations
    agreed = {
        name: every[0][name]
        for name in _DEFAULTS
        if name in every[0] and all(values.get(name) == every[0][name] for values in every)
    }
    # A restraint that some row asks for is compared, so its cache speaks for no other row.
    open_names = [
        name
        for name, value in RESTRAINTS.items()
        if not any(values.get(name) == value for values in every)
    ]
    caches: dict[tuple[Any, ...], list[Cache]] = {}
    restraints: dict[tuple[Any, ...], Values] = {}
    result = []
    for combination, values in zip(combinations, every, strict=True):
        place = tuple(values.get(name) for name in _PLACES)
        if place not in caches:
            # A cache without views is often a teacher's, and says nothing of what to tune.
            found, takes_any = _caches_of(values), all(map(is_probe, every)) or "cache" in values
            takes_tokens = any("tune_last" in values for values in every)
            caches[place] = [
                cache
                for cache in found
                if takes_any or cache.identity.views or (takes_tokens and cache.identity.tune_last)
            ]
        if not (caches[place] or "dataset" in values):
            raise SettingsError("Name the images with --dataset: no cache has views to tune from.")
        method = find_method(values.get("algorithm", Recipe.algorithm)).method
        has_own = method.default_backbone and "cache" not in values
        own = {"backbone": method.default_backbone} if has_own else {}
        if "init" in values:
            use = UseSettings(device="cpu", weights=values.get("weights"))
            start = load_start(Path(values["init"]).expanduser(), use)
            own = {"backbone": given_name(start.only_network("--init").backbone.name)}
            own |= kept_settings(values, start)
        unsaid = _unsaid(own | values, agreed, caches[place]) | own
        if "cache" in values and may_take_tokens(values):
            unsaid |= imposed(caches[place][0].identity, ["tune_last"])
        if names := [name for name in unsaid_restraints(own | values) if name in open_names]:
            dataset = (unsaid | values)["dataset"]
            if (key := (*place, dataset, *names)) not in restraints:
                of_dataset = [
                    cache
                    for cache in caches[place]
                    if "dataset" in values or cache.manifest.origin.source == dataset
                ]
                restraints[key] = _restraints(of_dataset, agreed, names)
            unsaid |= restraints[key]
        result.append(dataclasses.replace(combination, shared=unsaid | combination.shared))
    return result


def _caches_of(values: Values) -> list[Cache]:
    settings = TrainSettings(
        use_cache=True, **{key: values[key] for key in _PLACES if key in values}
    )
    if settings.cache:
        return [Cache(settings.cache, read_manifest(settings.cache))]
    caches = [Cache(*found) for found in readable_manifests(settings.cache_dir).items()]
    if settings.dataset is None:
        if not caches:
            raise SettingsError(
                f"Name the images with --dataset: there is no cache in {settings.cache_dir} to "
                "take them from."
            )
        return caches
    source = str(find_dataset(settings.dataset, settings.data_dir))
    return [
        cache
        for cache in caches
        if cache.manifest.origin.source == source
        or cache.manifest.origin.name.casefold() == settings.dataset.casefold()
    ]


def _restraints(caches: list[Cache], agreed: Values, names: list[str]) -> Values:
    """Those of --no-flip and --augment none that one dataset's caches were built with."""
    caches = [cache for cache in caches if cache.identity.views]
    for name, value in agreed.items():
        caches = _with(caches, name, value) or caches
    if len({tuple(imposed(cache.identity, names)) for cache in caches}) > 1:
        caches = list(filter(_is_fresh, caches)) or caches
    return imposed(least_imposing(caches, names)[0].identity, names) if caches else {}


def _is_fresh(cache: Cache) -> bool:
    with suppress(CacheError):  # its index is damaged
        return not source_changes(cache, strict=True)
    return False


def _unsaid(values: Values, agreed: Values, caches: list[Cache]) -> Values:
    unsaid: Values = {}
    for name, value in agreed.items():
        caches = _with(caches, name, value) or (caches if "dataset" not in values else [])
    if "dataset" not in values:
        sources = (cache.manifest.origin.source for cache in caches)
        unsaid["dataset"] = _the_one("dataset", sources, None)
    for name, default in _DEFAULTS.items():
        if name not in values:
            found = {getattr(cache.identity, name) for cache in caches}
            if name == "backbone":
                found = {given_name(stored) for stored in found if stored + CORRECTED not in found}
            unsaid[name] = _the_one(name, found, default)
            caches = _with(caches, name, unsaid[name])
    for network, name in (("backbone", "weights"), ("anchor_backbone", "anchor_weights")):
        if (backbone := (unsaid | values).get(network)) and name not in values:
            of_it = _with(caches, "backbone", backbone)
            files = (cache.manifest.origin.weights_file for cache in of_it)
            if file := _the_one(name, files, None):
                unsaid[name] = Path(file)
    return unsaid


def _with(caches: list[Cache], name: str, value: Any) -> list[Cache]:
    if name == "backbone":
        return [cache for cache in caches if may_mean(value, cache.identity.backbone)]
    return [cache for cache in caches if getattr(cache.identity, name) == value]


def _the_one(name: str, found: Iterable[Any], default: Any) -> Any:
    """What the caches agree on. The default wins if it is among them, or there are none."""
    values = set(found)
    if not values or default in values:
        return default
    if len(values) > 1:
        choices = ", ".join(sorted(map(str, values)))
        raise SettingsError(f"There are caches for {choices}. Choose with {flag(name)}.")
    return values.pop()
