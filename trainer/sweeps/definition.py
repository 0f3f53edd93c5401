"""A sweep file, checked and multiplied out. It needs no torch, so a mistake is refused at once."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featcache.errors import SettingsError
from featcache.settings import BuildSettings, flag, nearest, no_such_setting, several
from trainer.config.settings import FLAG_TYPES, SHORT_FORMS, TEACHER_KEYS, TrainSettings, read_toml
from trainer.recipe import Recipe
from trainer.runs.copies import SweepFile
from trainer.runs.search import DOMAINBED_RULES, SelectionRule

Values = dict[str, Any]

MAX_COMBINATIONS = 2000
PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
CACHE_KEYS = ("views", "probes", "view_seed", "format", "pixels")
EACH_DOMAIN = "*"  # as a train_domain

_NEGATIONS = {f"no_{name}": name for name, kind in FLAG_TYPES.items() if kind is bool}
_NEGATIONS |= {"no_pixels": "pixels"}
_SECTIONS = ("grid", "variant", "choose", "draws")
_OF_THE_WHOLE_SWEEP = ("out", "device")
_OF_THE_COMMAND = ("workers", "scheduler", "detach", "dry_run", "json")
_DOMAINS = ("test_domain", "train_domain")
_REPEATS = ("seed", "dataset", *_DOMAINS)  # these repeat a row of the table and make no new one
_PLACES = (*_DOMAINS, "dataset", "protocol")  # the title and columns of a table say these


@dataclass(frozen=True)
class Combination:
    """A variant at one point of the grid."""

    name: str | None
    own: Values  # the variant's, each of which must have an effect
    shared: Values  # the rest, left out where they have none
    shown: tuple[str, ...]  # the keys that tell it from others of its name
    flagged: frozenset[str] = frozenset()  # the keys that the command line set
    variant: str | None = None  # its name in the file, which it loses with its method

    @property
    def values(self) -> Values:
        return self.shared | self.own

    def label(self, in_effect: Values) -> str:
        pairs = [f"{key}={_spelt(in_effect[key])}" for key in self.shown if key in in_effect]
        return ", ".join([self.name, *pairs] if self.name else pairs)


@dataclass(frozen=True)
class Sweep:
    combinations: list[Combination]
    choose: bool  # whether the rows compete, on source validation
    out: Path
    device: str
    rule: SelectionRule | None = None  # one of DomainBed's, in place of `choose`
    draws: int | None = None  # of each combination; without any, the rows compete under the rule
    rows: tuple[str, ...] = ()  # as `--rows` gave them; with none, all are trained
    file: SweepFile | None = None  # for its runs to keep


def read_sweep(file_or_preset: str, flags: Mapping[str, Any], rows: Sequence[str] = ()) -> Sweep:
    """`flags` override the file, and replace the grid's axes of their names. Several values
    of a flag are an axis, but several domains are those of one run."""
    path = _locate(file_or_preset)
    settings = {key: value for key, value in flags.items() if key not in ("choose", "draws")}
    lists = {
        key: value
        for key, value in settings.items()
        if isinstance(value, list) and key not in _DOMAINS
    }
    axes, overrides = (
        _grid(lists, {}),
        _checked({k: settings[k] for k in settings if k not in lists}),
    )
    document = read_toml(path)
    try:
        if not document:
            raise SettingsError(
                "it is empty. A sweep has settings, a [grid] or [[variant]] tables."
            )
        search = {key: value for key, value in flags.items() if key not in settings}
        sweep = _sweep(document | search, overrides, axes)
    except SettingsError as error:
        raise SettingsError(f"{file_or_preset}: {error}") from error
    file = SweepFile.read(path, is_preset=path in PRESETS.values())
    return dataclasses.replace(sweep, rows=tuple(rows), file=file)


def _locate(file_or_preset: str) -> Path:
    path = Path(file_or_preset).expanduser()
    if path.is_file():
        return path
    if preset := PRESETS.get(file_or_preset.lower().replace("_", "-")):
        return preset
    raise SettingsError(
        f"{file_or_preset!r} is no file, and none of the presets {', '.join(PRESETS)}."
        + nearest(file_or_preset, PRESETS)
    )


def _sweep(document: Values, overrides: Values, axes: dict[str, list[Any]]) -> Sweep:
    choose, rule, draws = _search(document)
    top, in_turn = _lists_apart({key: document[key] for key in document if key not in _SECTIONS})
    common = _checked(top)
    if overrides.get("use_cache") is False or "cache" in overrides:
        common = {key: value for key, value in common.items() if key not in CACHE_KEYS}
    flagged = overrides | axes
    grid = _grid(in_turn, flagged) | _grid(document.get("grid", {}), flagged) | axes
    variants = _variants(document.get("variant", [{}]))
    count = len(variants) * math.prod(map(len, grid.values())) * (draws or 1)
    if count > MAX_COMBINATIONS:
        raise SettingsError(
            f"it has {count:,} combinations of settings, and a sweep takes {MAX_COMBINATIONS:,} at "
            "most. Shorten its lists, or split it into several files."
        )

    combinations = []
    in_file = document.get("grid", {}).get("algorithm", [common.get("algorithm", Recipe.algorithm)])
    varying = [key for key in grid if key not in axes or len(axes[key]) > 1]
    for point in itertools.product(*grid.values()):
        shared = common | dict(zip(grid, point, strict=True)) | overrides
        for variant, values in variants:
            # "ERM" is no name for the runs of another method.
            methods = [values["algorithm"]] if "algorithm" in values else in_file
            is_replaced = "algorithm" in flagged and not _is_among(shared["algorithm"], methods)
            name = None if is_replaced else variant
            own = {key: value for key, value in values.items() if key not in flagged}
            changed = [key for key in values if key in flagged and shared[key] != values[key]]
            apart = [key for key in varying if key not in (*_REPEATS, *values)]
            said = changed if name else values
            shown = tuple(key for key in dict.fromkeys([*said, *apart]) if key not in _PLACES)
            rest = {key: value for key, value in shared.items() if key not in own}
            combinations.append(Combination(name, own, rest, shown, frozenset(flagged), variant))
    whole = {
        key: value for key, value in (common | overrides).items() if key in _OF_THE_WHOLE_SWEEP
    }
    settings = TrainSettings(use_cache=True, **whole)
    return Sweep(combinations, choose, settings.out, settings.device, rule, draws)


def _is_among(algorithm: str, others: list[Any]) -> bool:
    return any(Path(algorithm.lower()) == Path(str(other).lower()) for other in others)


def _search(document: Values) -> tuple[bool, SelectionRule | None, int | None]:
    draws = document.get("draws")
    choose = document.get("choose", False if draws is None else SelectionRule.TRAINING_DOMAIN)
    if draws is not None and (type(draws) is not int or draws < 1):
        raise SettingsError(f"draws must be a whole number, 1 or more, not {draws!r}.")
    if choose in DOMAINBED_RULES:
        return False, SelectionRule(choose), draws
    if not isinstance(choose, bool):
        raise SettingsError(
            f"choose must be true, false or one of {', '.join(DOMAINBED_RULES)}, not {choose!r}."
            + nearest(str(choose), DOMAINBED_RULES)
        )
    if draws:
        raise SettingsError(
            f"draws compete within each row, so they cannot go with choose = {_spelt(choose)}. "
            f"Drop one, or choose by a rule: {', '.join(DOMAINBED_RULES)}."
        )
    return choose, None, None


def _lists_apart(table: Values) -> tuple[Values, Values]:
    """Wherever it stands in a file, a list of domains means each in turn."""
    lists = {
        key: value
        for key, value in table.items()
        if key.replace("-", "_") in _DOMAINS and isinstance(value, list)
    }
    return {key: value for key, value in table.items() if key not in lists}, lists


def _grid(table: object, overrides: Values) -> dict[str, list[Any]]:
    if not isinstance(table, dict):
        raise SettingsError("grid must be one table, headed [grid].")
    grid = {}
    for key, values in table.items():
        name = _name(key)
        _refuse_if_of_the_whole(name, "[grid]")
        if not isinstance(values, list) or not values:
            raise SettingsError(
                f"{key} under [grid] must be a list of one value or more, not {values!r}. "
                "Settings of every job go above [grid]."
            )
        if len(values) > MAX_COMBINATIONS:
            raise SettingsError(f"{key} has more than the {MAX_COMBINATIONS:,} values allowed.")
        if name not in overrides:
            grid[name] = list(dict.fromkeys(_checked({key: value})[name] for value in values))
    return grid


def _variants(tables: object) -> list[tuple[str | None, Values]]:
    if not (
        tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)
    ):
        raise SettingsError("each variant must be a table headed [[variant]], in double brackets.")
    variants: list[tuple[str | None, Values]] = []
    names = set()
    for table in tables:
        name = str(table["name"]) if "name" in table else None
        if name and name in names:
            raise SettingsError(f"two variants are named {name!r}.")
        names.add(name)
        variants += [(name, values) for values in _in_turn(table)]
    return variants


def _in_turn(variant: Values) -> Iterator[Values]:
    single, lists = _lists_apart({key: value for key, value in variant.items() if key != "name"})
    values, grid = _checked(single), _grid(lists, {})
    for key in values:
        _refuse_if_of_the_whole(key, "a variant")
    for point in itertools.islice(itertools.product(*grid.values()), MAX_COMBINATIONS + 1):
        yield values | dict(zip(grid, point, strict=True))


def _checked(table: Mapping[str, Any]) -> Values:
    """Each value as its setting holds it. Whether they go together is for later."""
    values = {}
    for key, value in table.items():
        name = _name(key)
        is_option = name not in (*FLAG_TYPES, *CACHE_KEYS, *TEACHER_KEYS)  # if some method has it
        first = value[0] if value and isinstance(value, list) else value
        if not isinstance(first, bool | int | float | str):
            if is_option:
                raise SettingsError(no_such_setting(key, [*FLAG_TYPES, *CACHE_KEYS, *_SECTIONS]))
            if name in SHORT_FORMS:
                raise SettingsError(f"{key} cannot be {value!r}.")
        if isinstance(value, list) and not (value and name in _DOMAINS):
            raise SettingsError(f"{key} takes one value here. Lists of values go under [grid].")
        if name in values:
            raise SettingsError(f"{name} is set twice, the second time as {key}.")
        if key.replace("-", "_") in _NEGATIONS and isinstance(value, bool):
            value = not value
        values[name] = _as_held(name, value)
    return values


def _as_held(name: str, value: object) -> Any:
    if name in TEACHER_KEYS:
        try:
            return _as_held(TEACHER_KEYS[name], value)
        except SettingsError as error:
            raise SettingsError(f"{name}: {error}") from error
    if name in CACHE_KEYS:
        return BuildSettings.checked(name, value)
    if name not in TrainSettings.flags():
        return value  # an option, which only its method can check
    held = TrainSettings.checked(name, value)
    if name in _DOMAINS:
        return domains[0] if len(domains := several(held)) == 1 else domains
    return held


def _name(key: str) -> str:
    name = key.replace("-", "_")
    name = _NEGATIONS.get(name, name)
    if name in _OF_THE_COMMAND:
        raise SettingsError(f"{key} is no setting of a run. Give {flag(name)} to the command.")
    if name in _SECTIONS:
        raise SettingsError(f"{key} belongs to the whole sweep. Move it above the first table.")
    return name


def _refuse_if_of_the_whole(name: str, place: str) -> None:
    if name in _OF_THE_WHOLE_SWEEP:
        raise SettingsError(f"{name} is the same for every job. Move it from {place} to the top.")


def _spelt(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value).lower() if isinstance(value, bool) else str(value)
