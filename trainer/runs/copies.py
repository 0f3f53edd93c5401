"""A run's copies of its method's files and of its sweep file. None is run unless it is named."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from featcache.durable import write_whole
from featcache.errors import one_line
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.git import GitState, git_state


class UnnamedCodeError(RunError):
    """A run's method is needed, and `file` holds it. The message ends in a command naming it."""

    def __init__(self, reason: str, command: Sequence[str], file: Path) -> None:
        self.reason, self.file = reason, file
        super().__init__(self.message_with(command))

    def message_with(self, command: Sequence[str]) -> str:
        """`command` is the words after `dccl`, with no --algorithm among them."""
        end = command.index("--") if "--" in command else len(command)
        words = ["dccl", *command[:end], "--algorithm", str(self.file), *command[end:]]
        return f"{self.reason}\n  {one_line(shlex.join(words))}"


@dataclass(frozen=True)
class SweepFile:
    """As it was when the sweep was planned, since it may be edited while the jobs wait."""

    name: str
    text: str
    git_commit: str | None = None
    git_modified: bool | None = None

    @classmethod
    def read(cls, path: Path, *, is_preset: bool) -> Self:
        content, real = path.read_bytes(), path.resolve()
        # A repository around the installed package is not the one that a preset came from.
        git = GitState() if is_preset else git_state(real.parent, {real: content})
        return cls(path.name, content.decode(), *git)

    def keep_in(self, folder: RunFolder) -> Record:
        """Writes the copy, and gives what `settings.json` says of it."""
        write_whole(folder.sweep_file, self.text.encode())
        return {key: value for key, value in asdict(self).items() if key != "text"}


def keep_method(folder: RunFolder, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        write_whole(folder.method / name, content)


def method_copy(folder: RunFolder, algorithm: str) -> Path | None:
    """The copy of the main file of a method such as `mine@92f152`. Older runs have none."""
    file = folder.method / f"{Path(algorithm.rpartition('@')[0]).name}.py"
    return file if file.is_file() else None
