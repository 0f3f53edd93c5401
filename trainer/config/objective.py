"""From settings to a method and its recipe, and which settings have an effect on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from featcache.errors import BadValueError, SettingsError
from featcache.settings import BuildSettings, flag, no_such_setting
from trainer.config.partial import partial_defaults
from trainer.config.settings import SHORT_FORMS, TEACHER_KEYS, TrainSettings, conflicts
from trainer.method_table import METHODS
from trainer.methods import Dccl, Method, Miro, Needs, Pcl
from trainer.methods.files import MethodFile
from trainer.methods.options import Option, options_of
from trainer.methods.registry import FoundMethod, benchmark_defaults, config_class, find_method
from trainer.recipe import RECIPE_DEFAULTS, Recipe
from trainer.runs.naming import recorded_recipe, without_defaults

_PAPER_PROTOCOL: dict[str | None, dict[str, Any]] = {
    "VLCS": {"eval_every": 50, "tolerance": 0.2},
    "DomainNet": {"steps": 15_000, "eval_every": 500},
}
_VALIDATIONS_IN_EPOCHS = 10
_FLAGS = TrainSettings.flags()
# The settings whose effect depends on the method, beside its options.
_OF_THE_METHOD = {*RECIPE_DEFAULTS, "epochs", "init", "teacher"}
# Keys that a TOML file or a run's record has another use for.
_RESERVED = {
    *_FLAGS,
    *BuildSettings.flags(),
    *TEACHER_KEYS,
    *("name", "grid", "variant", "choose", "draws", "metric"),
}


@dataclass(frozen=True)
class Objective:
    method: type[Method]
    files_hash: str | None
    recipe: Recipe
    in_effect: dict[str, Any]  # the settings and options that matter to this method, as recorded
    departures: dict[str, Any]  # those of them that are not the paper's
    title: str | None  # of a user's method, for reports, which never load it
    files: MethodFile | None  # of a user's method, for the run to keep

    @property
    def needs(self) -> Needs:
        return self.method.needs(self.recipe)

    @property
    def selection(self) -> str:
        return self.recipe.selection or self.method.selection

    @property
    def anchor_backbone(self) -> str | None:
        return self.in_effect.get("anchor_backbone")

    @property
    def takes_gt(self) -> bool:
        return bool(self.in_effect.keys() & {"w_gt", "paper_beta"})

    @property
    def hashed(self) -> dict[str, Any]:
        """An option at its default is left out, so that adding one starts no run over."""
        return without_defaults(self.in_effect, _option_defaults(self.method))

    def with_facts(self, **facts: Any) -> "Objective":
        """With more that decides the result. None is the neutral value, and is left out."""
        facts = {name: value for name, value in facts.items() if value is not None}
        return replace(self, in_effect=self.in_effect | facts, departures=self.departures | facts)

    def without_probe_start(self) -> "Objective":
        """Where that was only a default, and the classifier cannot take it."""
        recipe = replace(self.recipe, probe_init=False)
        return replace(self, recipe=recipe, in_effect=self.in_effect | {"probe_init": False})

    def in_epochs(self, epochs: int, steps_an_epoch: float, eval_every: int | None) -> "Objective":
        """Runs of as many epochs compare, although each held-out domain leaves other steps."""
        steps = math.ceil(epochs * steps_an_epoch)
        usual = min(self.recipe.eval_every, max(1, steps // _VALIDATIONS_IN_EPOCHS))
        recipe = replace(self.recipe, steps=steps, eval_every=eval_every or usual)
        derived = ("steps",) if eval_every else ("steps", "eval_every")
        in_effect = {name: value for name, value in self.in_effect.items() if name not in derived}
        return replace(self, recipe=recipe, in_effect=in_effect).with_facts(epochs=epochs)


def unused_settings(values: Mapping[str, Any], benchmark: str | None = None) -> dict[str, str]:
    """Those of these settings and options that would have no effect, each with the reason.

    `dccl train` refuses them. A sweep leaves them out of the rows where they have none.
    """
    found = find_method(values.get("algorithm", Recipe.algorithm))
    options = _declared_options(found.method)
    used = _in_effect(found.method, _recipe(found, values, benchmark))
    switches = sorted(_spelt(name, False) for name in used if values.get(name) is False)
    unused = {}
    for name, value in values.items():
        if name in used or name in _FLAGS.keys() - _OF_THE_METHOD:
            continue
        if name in (*_FLAGS, *SHORT_FORMS, *options):
            method = " ".join([found.name, *switches])
            unused[name] = f"{_spelt(name, value)} would have no effect on {method}. Leave it out."
        else:
            known = ", ".join(options) or "none; a nested frozen dataclass Config declares them"
            problem = no_such_setting(name, [*options, *SHORT_FORMS, *_RESERVED])
            unused[name] = f"{problem} The options of {found.name}: {known}."
    return unused | conflicts({name: values[name] for name in values if name not in unused})


def resolve_objective(settings: TrainSettings, benchmark: str | None = None) -> Objective:
    given = settings.as_mapping()
    if unused := unused_settings(given, benchmark):
        raise SettingsError("\n".join(unused.values()))
    found = find_method(given.get("algorithm", Recipe.algorithm))
    method = found.method
    if given.get("anchor_backbone"):
        given["gt"] = False  # the two networks' maps differ
    recipe = _recipe(found, given, benchmark)
    values = {name: getattr(recipe, name) for name in RECIPE_DEFAULTS}
    values |= {name: getattr(recipe.config, name) for name in _declared_options(method)}
    values["selection"] = recipe.selection or method.selection
    neutral = RECIPE_DEFAULTS | {"selection": method.selection}
    used = _in_effect(method, recipe)
    in_effect = recorded_recipe({name: values[name] for name in values if name in used}, neutral)
    usual = _defaults(found, benchmark, given)
    departures = {name: value for name, value in in_effect.items() if value != usual[name]}
    title = str(found.title) if found.files_hash and found.title else None
    return Objective(method, found.files_hash, recipe, in_effect, departures, title, found.files)


def describe_methods(algorithms: list[str]) -> list[dict[str, Any]]:
    """What `dccl methods` shows."""
    return [
        {
            "name": found.name,
            "summary": (found.method.__doc__ or "").strip().partition("\n")[0],
            "options": [
                {"name": name, "default": option.default, "help": _help(found.method, name, option)}
                for name, option in _declared_options(found.method).items()
            ],
            "title": found.title,
        }
        for found in map(find_method, algorithms or METHODS)
    ]


def paper_settings(benchmark: str | None) -> dict[str, Any]:
    """Where the paper's protocol and its methods depart from their defaults on this benchmark."""
    dccl, miro, pcl = (benchmark_defaults(method, benchmark) for method in (Dccl, Miro, Pcl))
    prefixed = {f"miro_{name}": value for name, value in miro.items()}
    return _PAPER_PROTOCOL.get(benchmark, {}) | dccl | prefixed | pcl


def _recipe(found: FoundMethod, given: Mapping[str, Any], benchmark: str | None) -> Recipe:
    values = {**_defaults(found, benchmark, given), **given, "algorithm": found.name}
    options = {
        name: option.checked(
            values[name], flag(name) if name in SHORT_FORMS else f"The option {name}"
        )
        for name, option in _declared_options(found.method).items()
    }
    try:
        config = config_class(found.method)(**options)
    except ValueError as error:
        raise BadValueError(f"{found.name} refuses its options: {error}") from error
    return Recipe(**{name: values[name] for name in RECIPE_DEFAULTS}, config=config)


def _in_effect(method: type[Method], recipe: Recipe) -> set[str]:
    idle = method.settings_without_effect(recipe)
    if recipe.drop_patches and method.needs(recipe).anchors:  # which are of whole images
        idle = {*idle, "drop_patches"}
    return (_OF_THE_METHOD | _declared_options(method).keys()) - idle


def _declared_options(method: type[Method]) -> dict[str, Option]:
    options = options_of(config_class(method))
    if taken := options.keys() & _RESERVED:
        raise SettingsError(
            f"{min(taken)} is a setting already. Rename {method.__name__}'s option."
        )
    return options


def _option_defaults(method: type[Method]) -> dict[str, Any]:
    return {name: option.default for name, option in _declared_options(method).items()}


def _defaults(
    found: FoundMethod, benchmark: str | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    method = found.method
    usual = RECIPE_DEFAULTS | partial_defaults(given) | _option_defaults(method)
    usual |= _PAPER_PROTOCOL.get(benchmark, {})
    named = {name for changes in method.benchmark_defaults.values() for name in changes}
    if unknown := named - usual.keys():
        raise SettingsError(f"In benchmark_defaults: {no_such_setting(min(unknown), usual)}")
    own = {"algorithm": found.name, "augment": method.augment, **method.recipe_defaults}
    return usual | own | benchmark_defaults(method, benchmark)


def _help(method: type[Method], name: str, option: Option) -> str:
    notes = [option.rule.help]
    if option.rule.choices:
        notes.append(f"One of {', '.join(option.rule.choices)}.")
    for benchmark, changes in method.benchmark_defaults.items():
        if name in changes:
            notes.append(f"{benchmark}: {changes[name]}.")
    return " ".join(notes).strip()


def _spelt(name: str, value: Any) -> str:
    if name not in (*_FLAGS, *SHORT_FORMS):
        return f"{name}={value}"
    return flag(f"no_{name}" if value is False else name)
