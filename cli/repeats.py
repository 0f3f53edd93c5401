"""One rule for a flag that is given twice, in every command.

A flag that takes several values takes all. A later number or switch overrides an earlier one. Any
other flag names a thing, and two things are refused: to drop one would be to do other than asked.
"""

from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

from typer.core import TyperGroup

from cli.globs import with_one_folder_each
from cli.terminal import tell
from featcache.errors import SettingsError


class RepeatsChecked(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        earlier: dict[str, str] = {}
        for flag, value, is_number in _single_values(self, iter(args)):
            before, earlier[flag] = earlier.get(flag, value), value
            if before == value:
                continue
            if not is_number:
                raise SettingsError(
                    f"{flag} was given twice, as {before!r} and {value!r}, and takes one value. "
                    "Give one, or run the command once for each."
                )
            tell(f"{flag} {value} overrides {flag} {before}.")
        return super().parse_args(ctx, with_one_folder_each(self, args))


def _single_values(command: Any, words: Iterator[str]) -> Iterator[tuple[str, str, bool]]:
    """Each use of a flag that takes one value. The parser itself keeps only the last."""
    options = {
        name: option for option in command.params for name in option.opts if name.startswith("-")
    }
    for word in words:
        name, is_joined, value = word.partition("=")
        if word in getattr(command, "commands", ()):
            yield from _single_values(command.commands[word], words)
        elif word == "--":
            return
        elif (option := options.get(name)) and not option.is_flag:
            given = value if is_joined else next(words, None)
            if given is not None and not option.multiple:
                kind = get_type_hints(command.callback)[option.name]
                yield option.opts[0], given, not {int, float}.isdisjoint([kind, *get_args(kind)])
