"""An error's message, with the user's own command where that is the remedy."""

from collections.abc import Iterator, Sequence

from featcache.errors import DcclError
from trainer.runs.copies import UnnamedCodeError

# In these, --algorithm names the code of the run that they read.
_COMMANDS = ("evaluate", "predict", "soup", "analyze", "rerun")


def message_of(error: DcclError, arguments: Sequence[str]) -> str:
    if isinstance(error, UnnamedCodeError) and arguments[0] in _COMMANDS:
        return error.message_with([*_without_algorithm(iter(arguments))])
    return str(error)


def _without_algorithm(words: Iterator[str]) -> Iterator[str]:
    for word in words:
        if word == "--algorithm":
            next(words, None)
        elif not word.startswith("--algorithm="):
            yield word
