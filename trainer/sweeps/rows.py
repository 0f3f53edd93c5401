"""Fits the settings that a sweep's rows share to each of them.

`--w-gt` means nothing to a row without GT, which then goes without it. A value that means nothing
to any row is still an error.
"""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from featcache.cache.format.manifest import read_manifest
from featcache.errors import SettingsError
from featcache.settings import flag
from trainer.config.settings import TrainSettings
from trainer.config.spec import cache_request
from trainer.recipe import Recipe
from trainer.sweeps.definition import CACHE_KEYS, Combination, Values

log = logging.getLogger(__name__)

# Whether one of these has an effect depends only on those before it.
_SWITCHES = ("cdc", "pma", "anchor_backbone", "anchor_weights", "gt", "augment", "cache")
_RECIPE = [field.name for field in dataclasses.fields(Recipe) if field.name != "algorithm"]
_OPTIONAL = list(dict.fromkeys([*_SWITCHES, *_RECIPE, *CACHE_KEYS]))


@dataclass(frozen=True)
class Row:
    label: str
    settings: TrainSettings
    cache_settings: Values


def fitted(combinations: list[Combination]) -> list[Row]:
    rows = []
    refusals: dict[tuple[str, Any], SettingsError] = {}
    taken: set[tuple[str, Any]] = set()
    for combination in combinations:
        values = {key: value for key, value in combination.values.items() if key not in _OPTIONAL}
        settings = _settings(values)
        for key, value in _optional(combination):
            try:
                settings = _settings(values | {key: value})
            except SettingsError as error:
                if key in combination.own:
                    name = combination.label(combination.values)
                    raise SettingsError(f"In the variant {name!r}: {error}") from error
                refusals.setdefault((key, value), error)
            else:
                values[key] = value
                taken.add((key, value))
        label = combination.label(values) or settings.algorithm or Recipe.algorithm
        rows.append(Row(label, settings, {key: values[key] for key in CACHE_KEYS if key in values}))
    for setting, refusal in refusals.items():
        if setting not in taken:
            raise refusal
    for key in dict.fromkeys(key for key, _ in refusals):
        log.info(f"{flag(key)} applies to some rows only; the others go without it.")
    return rows


def _optional(combination: Combination) -> Iterator[tuple[str, Any]]:
    values = combination.values
    return ((key, values[key]) for key in _OPTIONAL if key in values)


def _settings(values: Values) -> TrainSettings:
    """Raises unless every value has an effect."""
    training = {key: value for key, value in values.items() if key not in CACHE_KEYS}
    settings = TrainSettings.from_mapping(training)
    request = cache_request(settings)
    if settings.cache and request.augment:
        jitter = read_manifest(settings.cache).identity.augment
        if jitter != request.augment:
            raise SettingsError(
                f"The cache {settings.cache} was made with --augment {jitter}, and these runs "
                f"take {request.augment}."
            )
    if (idle := values.keys() - training.keys()) and (settings.cache or not settings.use_cache):
        raise SettingsError(
            f"{flag(min(idle))} describes a cache for the sweep to find or build, so it needs "
            "--use-cache and no --cache."
        )
    return settings
