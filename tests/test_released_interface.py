"""Every released command, flag, public name and argument is still there.

`released_interface.txt` only grows. Flags follow from the fields of settings classes, so a rename
deep in the source would otherwise change the command line unnoticed.
"""

import inspect
from pathlib import Path

import typer

import featcache
import trainer
import trainer.losses
from cli.main import app

RELEASED = Path(__file__).with_name("released_interface.txt")


def flags_under(command, name):
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from ((name, flag) for flag in [*parameter.opts, *parameter.secondary_opts])
    for word, subcommand in getattr(command, "commands", {}).items():
        yield name, word
        yield from flags_under(subcommand, f"{name} {word}")


def arguments_of(function, name):
    """One that can be given by position keeps its place too."""
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        by_position = argument.kind == argument.POSITIONAL_OR_KEYWORD
        yield f"{name}()", f"{place}={argument.name}" if by_position else argument.name


def members_of(package):
    for word in package.__all__:
        yield package.__name__, word
        name, value = f"{package.__name__}.{word}", getattr(package, word)
        if inspect.isfunction(value):
            yield from arguments_of(value, name)
        elif inspect.isclass(value):
            for member in vars(value):
                if member == "__init__" or not member.startswith("_"):
                    yield name, member
                    if inspect.isroutine(method := getattr(value, member)):
                        yield from arguments_of(method, f"{name}.{member}")


def current():
    command, packages = typer.main.get_command(app), (featcache, trainer, trainer.losses)
    return {*flags_under(command, "dccl"), *(pair for one in packages for pair in members_of(one))}


def released():
    lines = (line.split(": ") for line in RELEASED.read_text().splitlines())
    return {(owner, word) for owner, words in lines for word in words.split()}


def test_nothing_released_is_gone():
    assert not released() - current()


def test_what_is_new_is_on_the_list():
    assert not current() - released()
