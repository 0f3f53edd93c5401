"""From settings to a method and its recipe, refusing any setting that would do nothing."""

import math
from dataclasses import dataclass, replace
from typing import Any

from featcache.errors import BadValueError, SettingsError
from featcache.settings import BuildSettings, flag, no_such_setting, value_type
from trainer.config.settings import TrainSettings
from trainer.methods import Dccl, Method, Miro, Needs, Pcl
from trainer.methods.options import Option, options_of
from trainer.methods.probe import Probe
from trainer.methods.registry import METHODS, find_method
from trainer.recipe import LATER_FIELDS, RECIPE_FIELDS, RELEASED_OPTIONS, Recipe

_PAPER_PROTOCOL: dict[str, dict[str, Any]] = {
    "VLCS": {"eval_every": 50, "tolerance": 0.2},
    "DomainNet": {"steps": 15_000, "eval_every": 500},
}
_OF_A_PROBE = {"algorithm", "seed", "label_ratio", "track_test"}
_OF_TUNING = ("epochs", "init", "teacher")
_VALIDATIONS_IN_EPOCHS = 10
_FLAGS = TrainSettings.flags()
# Keys that a TOML file or a run's record has another use for.
_RESERVED = {
    *_FLAGS,
    *BuildSettings.flags(),
    "name",
    "grid",
    "variant",
    "choose",
    "draws",
    "teacher_backbone",
    "teacher_image_size",
    "teacher_weights",
    "metric",
}


class NoEffectError(SettingsError):
    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names


@dataclass(frozen=True)
class Objective:
    method: type[Method]
    files_hash: str | None
    recipe: Recipe
    in_effect: dict[str, Any]  # the recipe's fields and the options that matter to this method
    departures: dict[str, Any]  # those of them that are not the paper's

    @property
    def needs(self) -> Needs:
        return self.method.needs(self.recipe)

    @property
    def selection(self) -> str:
        return selection_of(self.method, self.recipe)

    @property
    def is_probe(self) -> bool:
        return self.method is Probe

    def noting(self, **facts: Any) -> "Objective":
        """With more that decides the result. None is the neutral value, and is left out."""
        facts = {name: value for name, value in facts.items() if value is not None}
        return replace(self, in_effect=self.in_effect | facts, departures=self.departures | facts)

    def lasting(self, epochs: int, steps_an_epoch: float, eval_every: int | None) -> "Objective":
        """Runs of as many epochs compare, although each held-out domain leaves other steps."""
        steps = math.ceil(epochs * steps_an_epoch)
        usual = min(self.recipe.eval_every, max(1, steps // _VALIDATIONS_IN_EPOCHS))
        recipe = replace(self.recipe, steps=steps, eval_every=eval_every or usual)
        derived = ("steps",) if eval_every else ("steps", "eval_every")
        in_effect = {name: one for name, one in self.in_effect.items() if name not in derived}
        return replace(self, recipe=recipe, in_effect=in_effect).noting(epochs=epochs)

    @property
    def hashed(self) -> dict[str, Any]:
        """An option at its default is left out, so that adding one starts no run over."""
        options = options_of(self.method.Config)
        return {
            name: value
            for name, value in self.in_effect.items()
            if name in RECIPE_FIELDS or name not in options or value != options[name].default
        }


def resolve_objective(settings: TrainSettings, benchmark: str | None = None) -> Objective:
    name, method, files_hash = find_method(settings.algorithm or Recipe.algorithm)
    options = _declared_options(method)
    if unknown := [key for key in settings.options if key not in options]:
        known = ", ".join(options) or "none; a nested frozen dataclass Config declares them"
        problem = no_such_setting(unknown[0], [*options, *_RESERVED])
        raise NoEffectError(f"{problem} The options of {name}: {known}.", unknown)
    standard = _defaults(method, benchmark) | {"algorithm": name, "augment": method.augment}
    flags = (*RECIPE_FIELDS, *LATER_FIELDS)
    given = {key: value for key in flags if (value := getattr(settings, key)) is not None}
    given |= settings.options
    implied = {"algorithm": name} | ({"gt": False} if settings.anchor_backbone else {})
    values: dict[str, Any] = standard | given | implied
    values |= {key: option.checked(values[key]) for key, option in options.items()}
    try:
        config = method.Config(**{key: values[key] for key in options}) if options else None
    except ValueError as error:
        raise BadValueError(f"{name} refuses its options: {error}") from error
    # A method's option may have a later flag's name. The flag then sets that option alone.
    later = [key for key in LATER_FIELDS if key not in options]
    recipe = Recipe(**{key: values[key] for key in (*RECIPE_FIELDS, *later)}, config=config)

    used = set(flags).difference(RELEASED_OPTIONS) | method.options_in_effect(recipe)
    if selection_of(method, recipe) != "swad":
        used -= {"tolerance"}
    if method is Probe:
        used = _OF_A_PROBE
        given |= {key: value for key in _OF_TUNING if (value := getattr(settings, key))}
    if idle := [key for key in given if key not in used]:
        terms_off = sorted(_spelt(key, False) for key in used if given.get(key) is False)
        raise NoEffectError(
            f"{', '.join(_spelt(key, given[key]) for key in idle)} would have no effect on "
            f"{' '.join([name, *terms_off])}. Leave {'it' if len(idle) == 1 else 'them'} out.",
            idle,
        )
    in_effect = {key: values[key] for key in (*RECIPE_FIELDS, *sorted(options)) if key in used}
    neutral = {key: getattr(Recipe, key) for key in later} | {"selection": method.selection}
    in_effect |= {key: values[key] for key in later if values[key] not in (None, neutral[key])}
    departures = {key: value for key, value in in_effect.items() if value != standard[key]}
    return Objective(method, files_hash, recipe, in_effect, departures)


def selection_of(method: type[Method], recipe: Recipe) -> str:
    return recipe.selection or method.selection


def describe_methods(algorithms: list[str]) -> list[dict[str, Any]]:
    """What `dccl methods` shows."""
    described = []
    for name, method, _ in map(find_method, algorithms or METHODS):
        options, defaults, rows = _declared_options(method), _defaults(method, None), []
        for key in dict.fromkeys([*options, *(one for one in method.options if one in _FLAGS)]):
            rule = _FLAGS[key].metadata["rule"] if key in _FLAGS else options[key].rule
            notes = [(key in options and options[key].rule.help) or rule.help]
            notes += [f"One of {', '.join(rule.choices)}."] if rule.choices else []
            notes += [
                f"{benchmark}: {its[key]}."
                for benchmark, its in method.benchmark_defaults.items()
                if key in its
            ]
            rows.append({"name": key, "default": defaults[key], "help": " ".join(notes).strip()})
        summary = (method.__doc__ or "").strip().partition("\n")[0]
        described.append({"name": name, "summary": summary, "options": rows})
    return described


def _declared_options(method: type[Method]) -> dict[str, Option]:
    options = options_of(method.Config)
    for name, option in options.items():
        is_that_flag = name in RELEASED_OPTIONS and option.kind is value_type(_FLAGS[name])
        if name in _RESERVED and not (is_that_flag or name in LATER_FIELDS):
            raise SettingsError(f"{name} is a setting already. Rename {method.__name__}'s option.")
    return options


def paper_settings(benchmark: str | None) -> dict[str, Any]:
    """Where the paper's protocol and its methods depart from their defaults on this benchmark."""
    dccl, miro, pcl = (
        dict(one.benchmark_defaults.get(benchmark or "", {})) for one in (Dccl, Miro, Pcl)
    )
    prefixed = {f"miro_{name}": value for name, value in miro.items()}
    return _PAPER_PROTOCOL.get(benchmark or "", {}) | dccl | prefixed | pcl


def _defaults(method: type[Method], benchmark: str | None) -> dict[str, Any]:
    own = {name: option.default for name, option in options_of(method.Config).items()}
    usual = {name: getattr(Recipe, name) for name in (*RECIPE_FIELDS, *LATER_FIELDS)} | own
    if unknown := {name for one in method.benchmark_defaults.values() for name in one} - {*usual}:
        raise SettingsError(f"In benchmark_defaults: {no_such_setting(min(unknown), usual)}")
    # A method that reads a flag without declaring it gets what the paper's methods get.
    paper = {name: value for name, value in paper_settings(benchmark).items() if name not in own}
    for ancestor in reversed(method.__mro__):
        paper |= vars(ancestor).get("benchmark_defaults", {}).get(benchmark, {})
    return usual | dict(method.defaults(paper))


def _spelt(name: str, value: Any) -> str:
    if name not in _FLAGS:
        return f"{name}={value}"
    return flag(f"no_{name}" if value is False else name)
