"""Fits the settings that a sweep's rows share to each of them.

`--w-gt` means nothing to a row without GT, which then goes without it. A value that means nothing
to any row is still an error.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from featcache.cache.format.manifest import read_manifest
from featcache.errors import BadValueError, SettingsError
from featcache.settings import flag
from trainer.config.objective import NoEffectError
from trainer.config.resolver import cache_request
from trainer.config.settings import PROBE, TrainSettings
from trainer.recipe import LATER_FIELDS, RECIPE_FIELDS, Recipe
from trainer.sweeps.definition import CACHE_KEYS, TEACHER_KEYS, Combination, Values

log = logging.getLogger(__name__)

# Whether one of these has an effect depends only on those before it.
_SWITCHES = ("cdc", "pma", "anchor_backbone", "anchor_weights", "gt", "augment", "cache")
# As flags, these may take away the method or the term that a variant's own setting is for.
_OF_THE_OBJECTIVE = {"algorithm", "cdc", "pma", "gt", "anchor_backbone"}
_OF_TUNING = ("epochs", "init", "teacher", *TEACHER_KEYS, "w_teacher", *LATER_FIELDS)
# All but the algorithm.
_OPTIONAL = list(dict.fromkeys([*_SWITCHES, *_OF_TUNING, *RECIPE_FIELDS[1:], *CACHE_KEYS]))
_SHARED_WITH_TEACHER = ("dataset", "data_dir", "cache_dir", "skip_unreadable", "precision")
_YET_TO_BE_FOUND = Path("teacher")


@dataclass(frozen=True)
class Row:
    label: str
    settings: TrainSettings
    cache_settings: Values
    values: Values = field(default_factory=dict)  # all that the user gave it
    is_named: bool = False  # or else its label only spells out settings

    @property
    def teacher(self) -> "Row | None":
        """A row that asks for the teacher's cache: a probe of that network reads the same."""
        own = {name: self.values[key] for key, name in TEACHER_KEYS.items() if key in self.values}
        shared = {name: getattr(self.settings, name) for name in _SHARED_WITH_TEACHER}
        settings = TrainSettings(algorithm=PROBE, device=self.settings.device, **shared, **own)
        return Row(self.label, settings, {}) if own else None

    def taking(self, drawn: Values) -> Values:
        """Those of a draw's values that the user has not set, and that have an effect."""
        _, refused = _fit(drawn | self.values)
        return {key: drawn[key] for key in drawn if key not in self.values and key not in refused}


def fitted(combinations: list[Combination]) -> list[Row]:
    rows = []
    refusals: dict[tuple[str, Any], SettingsError] = {}
    taken: set[tuple[str, Any]] = set()
    for combination in combinations:
        every = combination.values
        settings, refused = _fit(every)
        for key, refusal in refused.items():
            if key not in combination.own:
                refusals.setdefault((key, every[key]), refusal)
            elif not combination.flagged & _OF_THE_OBJECTIVE:
                raise SettingsError(f"In the variant {combination.label(every)!r}: {refusal}")
        values = {key: value for key, value in every.items() if key not in refused}
        taken.update(values.items())
        label = combination.label(values) or settings.algorithm or Recipe.algorithm
        of_cache = {key: values[key] for key in CACHE_KEYS if key in values}
        rows.append(Row(label, settings, of_cache, values, is_named=bool(combination.name)))
    for setting, refusal in refusals.items():
        if setting not in taken:
            raise refusal
    for key in dict.fromkeys(key for key, _ in refusals):
        name = flag(key) if key in _OPTIONAL else key
        log.info(f"{name} applies to some rows only; the others go without it.")
    return rows


def _fit(values: Values) -> tuple[TrainSettings, dict[str, SettingsError]]:
    """The settings that go together, and why each of the others does not."""
    try:
        return _settings(values)
    except SettingsError as error:
        last = next((key for key in reversed(_OPTIONAL) if key in values), None)
        if last is None or isinstance(error, BadValueError):
            raise
    # Either the last is at fault, or one before it.
    settings, refused = _fit({key: value for key, value in values.items() if key != last})
    try:
        kept = {
            key: value for key, value in values.items() if key not in refused.keys() & _OPTIONAL
        }
        settings, idle_options = _settings(kept)
    except BadValueError:
        raise
    except SettingsError as error:
        return settings, refused | {last: error}
    return settings, {key: refused[key] for key in refused if key in _OPTIONAL} | idle_options


def _settings(values: Values) -> tuple[TrainSettings, dict[str, SettingsError]]:
    """Raises unless every flag has an effect. Options without one are left out, with the reason."""
    training = {key: values[key] for key in values if key not in (*CACHE_KEYS, *TEACHER_KEYS)}
    if "teacher_backbone" in values:
        if "teacher" in values:
            raise SettingsError("teacher and teacher_backbone both name a teacher. Give one.")
        training["teacher"] = _YET_TO_BE_FOUND
    elif stray := values.keys() & TEACHER_KEYS:
        raise SettingsError(f"{min(stray)} has no effect without teacher_backbone.")
    settings = TrainSettings.from_mapping(training)
    try:
        request = cache_request(settings)
    except NoEffectError as error:
        if not (idle_options := [name for name in error.names if name in settings.options]):
            raise
        settings, others = _settings({key: values[key] for key in values if key != idle_options[0]})
        return settings, {idle_options[0]: error} | others
    if settings.cache and request.augment:
        jitter = read_manifest(settings.cache).identity.augment
        if jitter != request.augment:
            raise SettingsError(
                f"The cache {settings.cache} was made with --augment {jitter}, and these runs "
                f"take {request.augment}."
            )
    if (idle := values.keys() & CACHE_KEYS) and (settings.cache or not settings.takes_cache):
        raise SettingsError(
            f"{flag(min(idle))} describes a cache for the sweep to find or build, so it needs "
            "--use-cache and no --cache."
        )
    return settings, {}
