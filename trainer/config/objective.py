"""From settings to a method and its recipe, refusing any setting that would do nothing."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from featcache.datasets.catalogue import settings_for
from featcache.errors import SettingsError
from featcache.settings import flag
from trainer.config.settings import TrainSettings
from trainer.methods.base import Method, Needs
from trainer.methods.registry import find_method
from trainer.recipe import Recipe

_FIELDS = [field.name for field in dataclasses.fields(Recipe)]
_READ_BY_THE_LOOP = {
    *("algorithm", "steps", "batch_size", "eval_every", "seed", "lr", "label_ratio"),
    *("augment", "tolerance", "probe_init", "track_test"),
}


@dataclass(frozen=True)
class Objective:
    method: type[Method]
    recipe: Recipe
    in_effect: dict[str, Any]  # the recipe's fields that matter to this method
    departures: dict[str, Any]  # those of them that are not the paper's

    @property
    def needs(self) -> Needs:
        return self.method.needs(self.recipe)


def resolve_objective(settings: TrainSettings, benchmark: str | None = None) -> Objective:
    name, method = find_method(settings.algorithm or Recipe.algorithm)
    paper = method.defaults(settings_for(benchmark))
    defaults: dict[str, Any] = {field: paper[field] for field in _FIELDS if field in paper}
    standard = Recipe(**defaults, algorithm=name, augment=method.augment)

    given = {field: value for field in _FIELDS if (value := getattr(settings, field)) is not None}
    implied = {"algorithm": name} | ({"gt": False} if settings.anchor_backbone else {})
    recipe = dataclasses.replace(standard, **given | implied)  # type: ignore[arg-type]

    used = _READ_BY_THE_LOOP | method.options_in_effect(recipe)
    if method.selection != "swad":
        used -= {"tolerance"}
    if idle := [field for field in given if field not in used]:
        spelt = [flag(f"no_{field}" if given[field] is False else field) for field in idle]
        terms_off = [flag(f"no_{term}") for term in used if given.get(term) is False]
        raise SettingsError(
            f"{', '.join(spelt)} would have no effect on {' '.join([name, *sorted(terms_off)])}. "
            f"Leave {'it' if len(idle) == 1 else 'them'} out."
        )
    in_effect = {field: getattr(recipe, field) for field in _FIELDS if field in used}
    departures = {
        field: value for field, value in in_effect.items() if value != getattr(standard, field)
    }
    return Objective(method, recipe, in_effect, departures)
