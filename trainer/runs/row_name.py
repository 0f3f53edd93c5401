"""The name that a sweep gave a run's row. It is kept in the run's folder, and moves with it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from trainer.runs.folder import RunError, RunFolder, read_record, write_record

_FILE = "row.json"
_REMEDY = "Repeat its sweep, or remove it."


@dataclass(frozen=True)
class RowName:
    text: str
    stands_for: tuple[str, ...] = ()  # the settings that a label need not spell out beside it

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        path = folder.path / _FILE
        if not path.exists():
            return None
        match read_record(path, _REMEDY):
            case {"name": str(text), "stands_for": list(settings)}:
                return cls(text, tuple(map(str, settings)))
        raise RunError(f"{path} is damaged. {_REMEDY}")

    def write(self, folder: RunFolder) -> None:
        with suppress(RunError):
            if self.read(folder) == self:
                return
        write_record(folder.path / _FILE, {"name": self.text, "stands_for": self.stands_for})
