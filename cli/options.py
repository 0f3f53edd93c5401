"""Command-line options from a settings class, so that no setting is described twice."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from featcache.settings import Rule, Settings, flag, value_type

Command = TypeVar("Command", bound=Callable[..., None])

SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="An option of the method; `dccl methods` lists them. Repeat it for more.",
        rich_help_panel="Method",
    ),
]

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "PATH"}


def with_options(
    settings: type[Settings], only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Give a command an option for each setting. They reach it in its `**flags`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
        fields = [field for name, field in settings.flags().items() if not only or name in only]
        parameters = own + [_parameter(field) for field in fields]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    rule: Rule = field.metadata["rule"]
    kind, default = value_type(field), field.metadata["default"]
    names = flag(field.name) + (f"/{flag('no_' + field.name)}" if kind is bool else "")
    notes = [rule.help]
    if rule.choices:
        notes.append(f"One of {', '.join(rule.choices)}.")
    if rule.shown_default or default not in (None, False) or type(default) is int:
        variable = f"${rule.variable}, else " if rule.variable else ""
        notes.append(f"Default: {variable}{rule.shown_default or default}.")
    # Every option defaults to None, so that a flag that was given can be told from a default.
    option = typer.Option(
        names,
        help=" ".join(notes),
        metavar=_METAVARS.get(kind),
        show_default=False,
        rich_help_panel=rule.panel,
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )
