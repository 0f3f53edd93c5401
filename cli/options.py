"""Command-line options from a settings class, so that no setting is described twice."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, TypeVar

import typer

from cli.terminal import JsonFlag, print_json, prints_aside
from featcache.settings import SettingRule, Settings, flag, value_type
from trainer.config.settings import SHORT_FORMS

Command = TypeVar("Command", bound=Callable[..., Any])
Answer = Iterator[object]

SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="An option that `dccl methods` lists."),
]

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "PATH"}


def with_options(
    settings: type[Settings], only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Give a command an option for each setting. They reach it in its `**flags`."""
    return lambda command: _extended(
        command,
        [parameter for parameter in _parameters(settings) if not only or parameter.name in only],
    )


def with_short_forms(command: Command) -> Command:
    """Give a command the flags that are short for `--set`. They reach it in its `**flags`."""
    panel = "Methods' options, which `dccl methods dccl dccl-paper pcl` explains"
    parameters = []
    for name, kind in SHORT_FORMS.items():
        value = "true or false" if kind is bool else _METAVARS[kind]
        parameters.append(_flag(name, kind, f"Short for --set {name}={value}.", panel))
    return _extended(command, parameters)


def with_json(command: Callable[..., Answer]) -> Callable[..., None]:
    """A command yields its result, then draws it for people. `--json` prints it and stops there."""

    @functools.wraps(command)
    def run(as_json: bool, **arguments: Any) -> None:
        answer = command(**arguments)
        if not as_json:
            for _ in answer:
                pass
            return
        with prints_aside():
            result = next(answer)
        print_json(result)

    return _extended(run, [_keyword("as_json", JsonFlag, False)])


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, [])}


def _extended(command: Command, more: list[inspect.Parameter]) -> Command:
    signature = inspect.signature(command)
    parameters = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ] + more
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _parameters(settings: type[Settings]) -> Iterator[inspect.Parameter]:
    panel = None
    for name, field in settings.flags().items():
        rule: SettingRule = field.metadata["rule"]
        kind, panel, notes = value_type(field), rule.panel or panel, [rule.help]
        if rule.choices:
            notes.append(f"One of {', '.join(rule.choices)}.")
        if default := settings.shown_default(name):
            notes.append(f"Default: {default}.")
        yield _flag(name, kind, " ".join(notes), panel, repeats=rule.repeats)


def _flag(
    name: str, kind: type, help: str, panel: str | None, *, repeats: bool = False
) -> inspect.Parameter:
    option = typer.Option(
        flag(name) + (f"/{flag('no_' + name)}" if kind is bool else ""),
        help=help,
        metavar=_METAVARS.get(kind),
        show_default=False,
        rich_help_panel=panel,
    )
    # Every option defaults to None, so that a flag that was given can be told from a default.
    taken: Any = GenericAlias(list, kind) if repeats else kind
    return _keyword(name, Annotated[taken | None, option], None)


def _keyword(name: str, annotation: object, default: object) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
