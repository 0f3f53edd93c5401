"""Fits the settings that a sweep's rows share to each of them.

`--w-gt` means nothing to a row without GT, which then goes without it. A value that means nothing
to any row is still an error.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from featcache.cache.format.manifest import read_manifest
from featcache.errors import SettingsError
from featcache.settings import flag
from trainer.config.objective import unused_settings
from trainer.config.resolver import cache_request
from trainer.config.settings import FLAG_TYPES, TEACHER_KEYS, TrainSettings, takes_cache
from trainer.method_table import PROBE
from trainer.methods.registry import find_method
from trainer.recipe import Recipe
from trainer.reports.picking import Called, method_names, names_in, picked
from trainer.runs.row_name import RowName
from trainer.sweeps.definition import CACHE_KEYS, Combination, Values

log = logging.getLogger(__name__)

# As flags, these may take away the method or the term that a variant's own setting is for.
_OF_THE_OBJECTIVE = {"algorithm", "cdc", "pma", "gt", "anchor_backbone"}
_SHARED_WITH_TEACHER = ("dataset", "data_dir", "cache_dir", "skip_unreadable", "precision")
_YET_TO_BE_FOUND = Path("teacher")


@dataclass(frozen=True)
class SweepRow:
    label: str
    settings: TrainSettings
    cache_settings: Values
    values: Values = field(default_factory=dict)  # all that the user gave it
    name: RowName | None = None  # or else its label only spells out settings
    variant: str | None = None  # its name in the file

    @property
    def teacher(self) -> "SweepRow | None":
        """A row that asks for the teacher's cache: a probe of that network reads the same."""
        own = {name: self.values[key] for key, name in TEACHER_KEYS.items() if key in self.values}
        shared = {name: getattr(self.settings, name) for name in _SHARED_WITH_TEACHER}
        settings = TrainSettings(algorithm=PROBE, device=self.settings.device, **shared, **own)
        return SweepRow(self.label, settings, {}) if own else None

    def taking(self, drawn: Values) -> Values:
        """Those of a draw's values that the user has not set, and that have an effect."""
        unused = _unused(drawn | self.values)
        return {key: drawn[key] for key in drawn if key not in self.values and key not in unused}


def fitted(combinations: list[Combination]) -> list[SweepRow]:
    rows = []
    reasons: dict[tuple[str, Any], str] = {}
    taken: set[tuple[str, Any]] = set()
    for combination in combinations:
        every = combination.values
        unused = _unused(every)
        for key, reason in unused.items():
            if key not in combination.own:
                reasons.setdefault((key, every[key]), reason)
            elif not combination.flagged & _OF_THE_OBJECTIVE:
                raise SettingsError(f"In the variant {combination.label(every)!r}: {reason}")
        values = _without(every, unused)
        taken.update(values.items())
        settings = TrainSettings.from_mapping(_of_training(values))
        label = combination.label(values) or settings.algorithm or Recipe.algorithm
        of_cache = {key: values[key] for key in CACHE_KEYS if key in values}
        stands_for = tuple(dict.fromkeys([*combination.own, *combination.shown]))
        row_name = RowName(label, stands_for) if combination.name else None
        rows.append(SweepRow(label, settings, of_cache, values, row_name, combination.variant))
    for setting, reason in reasons.items():
        if setting not in taken:
            raise SettingsError(reason)
    for key in dict.fromkeys(key for key, _ in reasons):
        name = flag(key) if key in (*FLAG_TYPES, *CACHE_KEYS, *TEACHER_KEYS) else key
        log.info(f"{name} applies to some rows only; the others go without it.")
    return rows


def picked_rows(rows: list[SweepRow], given: Sequence[str]) -> list[SweepRow]:
    """Those that `--rows` names, in its order."""
    if not given:
        return rows
    called = [_called(row) for row in rows]
    return [rows[place] for place in picked(names_in(given, called), called)]


def _called(row: SweepRow) -> Called:
    algorithm = row.settings.algorithm or Recipe.algorithm
    found = find_method(algorithm)
    methods = (found.title or found.name, found.name, *method_names(algorithm))
    return Called(row.label, (row.variant,) if row.variant else (), methods)


def _unused(values: Values) -> dict[str, str]:
    """As `unused_settings`, with the keys that only a sweep has."""
    unused = _unfit_cache(values)
    unused |= unused_settings(_of_training(_without(values, unused)))
    if "teacher_backbone" in values and "teacher" in values:
        unused["teacher_backbone"] = "teacher and teacher_backbone both name a teacher. Give one."
    elif "teacher_backbone" in values and "teacher" in unused:
        unused["teacher_backbone"] = unused.pop("teacher")
    kept = _without(values, unused)
    if "teacher_backbone" not in kept:
        for key in filter(kept.__contains__, TEACHER_KEYS):
            unused[key] = f"{key} has no effect without teacher_backbone."
    if "cache" in kept or not takes_cache(kept):
        for key in filter(kept.__contains__, CACHE_KEYS):
            unused[key] = (
                f"{flag(key)} describes a cache for the sweep to find or build, so it needs "
                "--use-cache and no --cache."
            )
    return unused


def _unfit_cache(values: Values) -> dict[str, str]:
    """A named cache serves only the rows that take its jitter."""
    if "cache" not in values:
        return {}
    training = _of_training(values)
    settings = TrainSettings.from_mapping(_without(training, unused_settings(training)))
    wanted, stored = (
        cache_request(settings).augment,
        read_manifest(values["cache"]).identity.augment,
    )
    if wanted in (None, stored):
        return {}
    return {
        "cache": f"The cache {values['cache']} was made with --augment {stored}, and these runs "
        f"take {wanted}."
    }


def _of_training(values: Values) -> Values:
    training = _without(values, (*CACHE_KEYS, *TEACHER_KEYS))
    if "teacher_backbone" in values:
        training.setdefault("teacher", _YET_TO_BE_FOUND)
    return training


def _without(values: Values, keys: Collection[str]) -> Values:
    return {key: value for key, value in values.items() if key not in keys}
