"""The options that a method's `Config` declares."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, NamedTuple

from featcache.errors import SettingsError
from featcache.settings import SettingRule, checked


class Option(NamedTuple):
    kind: type
    default: Any
    rule: SettingRule

    def checked(self, value: Any, name: str) -> Any:
        if value is None and self.default is None:
            return None
        if self.kind is str and type(value) is int:  # `--set kind=2`
            value = str(value)
        return checked(value, self.kind, self.rule, name)


@functools.cache
def options_of(config: type) -> dict[str, Option]:
    own = vars(config)
    is_decorated = "__dataclass_fields__" in own
    written = set(own.get("__annotations__", {}))
    inherited = getattr(config, "__dataclass_fields__", {}).keys() & own.keys()
    ignored = (inherited - written) if is_decorated else (inherited | written)
    if ignored and "__slots__" not in own:
        raise SettingsError(
            f"{min(ignored)} would be ignored. A Config needs @dataclass(frozen=True) of its own, "
            "and a type for each option."
        )
    if not (dataclasses.is_dataclass(config) and config.__dataclass_params__.frozen):  # type: ignore[attr-defined]
        raise SettingsError(f"{config.__qualname__} must be a @dataclass(frozen=True).")
    hints = typing.get_type_hints(config)
    options = {
        field.name: _option(field, hints[field.name]) for field in dataclasses.fields(config)
    }
    return {name: option for name, option in options.items() if option}


def _option(field: dataclasses.Field[Any], hint: Any) -> Option | None:
    if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
        raise SettingsError(f"The option {field.name} needs a default.")
    rule = field.metadata.get("rule", SettingRule(""))
    default = field.metadata.get("default", field.default)
    if default is None and typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = next(kind for kind in typing.get_args(hint) if kind is not types.NoneType)
    choices = typing.get_args(hint)
    if typing.get_origin(hint) is Literal and all(type(choice) is str for choice in choices):
        hint, rule = str, dataclasses.replace(rule, choices=choices)
    if hint not in (bool, int, float, str) or default is dataclasses.MISSING:
        return None  # a constant, which no flag or file could spell
    option = Option(hint, default, rule)
    return option._replace(default=option.checked(default, f"The option {field.name}"))
