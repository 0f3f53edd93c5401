"""What a sweep leaves unsaid about its images and network, taken from the caches as `--use-cache`
takes it. It is settled for all rows at once, or they could not be compared."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from featcache.backbones.description import full_name
from featcache.cache.format.manifest import Manifest, read_manifest
from featcache.cache.library import readable_manifests
from featcache.datasets.sources import find_dataset
from featcache.errors import SettingsError
from featcache.settings import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, flag
from trainer.config.settings import TrainSettings, is_probe, takes_cache
from trainer.methods.registry import find_method
from trainer.models.loader import load_model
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
    caches: dict[tuple[Any, ...], list[Manifest]] = {}
    result = []
    for combination, values in zip(combinations, every, strict=True):
        place = tuple(values.get(name) for name in _PLACES)
        if place not in caches:
            # A cache without views is often a teacher's, and says nothing of what to tune.
            found, takes_any = _caches_of(values), all(map(is_probe, every)) or "cache" in values
            caches[place] = [cache for cache in found if takes_any or cache.identity.views]
        if not (caches[place] or "dataset" in values):
            raise SettingsError("Name the images with --dataset: no cache has views to tune from.")
        method = find_method(values.get("algorithm", Recipe.algorithm)).method
        has_own = method.default_backbone and "cache" not in values
        own = {"backbone": method.default_backbone} if has_own else {}
        if "init" in values:
            start = load_model(Path(values["init"]).expanduser(), UseSettings(device="cpu"))
            own = {"backbone": start.only_network("--init").backbone.name}
        unsaid = _unsaid(own | values, agreed, caches[place]) | own
        result.append(dataclasses.replace(combination, shared=unsaid | combination.shared))
    return result


def _caches_of(values: Values) -> list[Manifest]:
    settings = TrainSettings(
        use_cache=True, **{key: values[key] for key in _PLACES if key in values}
    )
    if settings.cache:
        return [read_manifest(settings.cache)]
    manifests = list(readable_manifests(settings.cache_dir).values())
    if settings.dataset is None:
        if not manifests:
            raise SettingsError(
                f"Name the images with --dataset: there is no cache in {settings.cache_dir} to "
                "take them from."
            )
        return manifests
    source = str(find_dataset(settings.dataset, settings.data_dir))
    return [
        manifest
        for manifest in manifests
        if manifest.origin.source == source
        or manifest.origin.name.casefold() == settings.dataset.casefold()
    ]


def _unsaid(values: Values, agreed: Values, caches: list[Manifest]) -> Values:
    unsaid: Values = {}
    for name, value in agreed.items():
        caches = _with(caches, name, value) or (caches if "dataset" not in values else [])
    if "dataset" not in values:
        unsaid["dataset"] = _the_one("dataset", (cache.origin.source for cache in caches), None)
    for name, default in _DEFAULTS.items():
        if name not in values:
            unsaid[name] = _the_one(
                name, (getattr(cache.identity, name) for cache in caches), default
            )
            caches = _with(caches, name, unsaid[name])
    for network, name in (("backbone", "weights"), ("anchor_backbone", "anchor_weights")):
        if (backbone := (unsaid | values).get(network)) and name not in values:
            files = (cache.origin.weights_file for cache in _with(caches, "backbone", backbone))
            if file := _the_one(name, files, None):
                unsaid[name] = Path(file)
    return unsaid


def _with(caches: list[Manifest], name: str, value: Any) -> list[Manifest]:
    wanted = full_name(value) if name == "backbone" else value
    return [cache for cache in caches if getattr(cache.identity, name) == wanted]


def _the_one(name: str, found: Iterable[Any], default: Any) -> Any:
    """What the caches agree on. The default wins if it is among them, or there are none."""
    values = set(found)
    if not values or default in values:
        return default
    if len(values) > 1:
        choices = ", ".join(sorted(map(str, values)))
        raise SettingsError(f"There are caches for {choices}. Choose with {flag(name)}.")
    return values.pop()
