"""The options that a method's `Config` declares."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, NamedTuple

from featcache.errors import SettingsError
from featcache.settings import Rule, checked


class Option(NamedTuple):
    name: str
    kind: type
    default: Any
    rule: Rule

    def checked(self, value: Any) -> Any:
        if value is None and self.default is None:
            return None
        if self.kind is str and type(value) is int:  # `--set kind=2`
            value = str(value)
        return checked(value, self.kind, self.rule, f"The option {self.name}")


@functools.cache
def options_of(config: type) -> dict[str, Option]:
    """Only a frozen dataclass declares any: an older method may have another use for the name."""
    if not (dataclasses.is_dataclass(config) and config.__dataclass_params__.frozen):  # type: ignore[attr-defined]
        return {}
    hints, fields = typing.get_type_hints(config), dataclasses.fields(config)
    if any(field.default is field.default_factory is dataclasses.MISSING for field in fields):
        return {}
    own = vars(config)
    declared = own.get("__annotations__", {}) if "__dataclass_fields__" in own else {}
    written = {*own.get("__annotations__", {}), *(one.name for one in fields if one.name in own)}
    if "__slots__" not in own and (lost := written - declared.keys()):
        raise SettingsError(
            f"{min(lost)} would be ignored. A Config needs @dataclass(frozen=True) of its own, and "
            "a type for each option."
        )
    options = (_option(field, hints[field.name]) for field in fields)
    return {option.name: option for option in options if option}


def _option(field: dataclasses.Field[Any], hint: Any) -> Option | None:
    rule, default = (
        field.metadata.get("rule", Rule("")),
        field.metadata.get("default", field.default),
    )
    if default is None and typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = next(kind for kind in typing.get_args(hint) if kind is not types.NoneType)
    if typing.get_origin(hint) is Literal and all(
        type(one) is str for one in typing.get_args(hint)
    ):
        hint, rule = str, dataclasses.replace(rule, choices=typing.get_args(hint))
    if hint not in (bool, int, float, str) or default is dataclasses.MISSING:
        return None  # a constant, which no flag or file could spell
    option = Option(field.name, hint, default, rule)
    return option._replace(default=option.checked(default))
