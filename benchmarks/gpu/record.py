"""A stage's entry in `gpu.json`. It is saved at each change, so a stopped stage loses nothing."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.figures import as_json


@dataclass(frozen=True)
class StageRecord:
    folder: Path
    stage: str

    @property
    def path(self) -> Path:
        return self.folder / "gpu.json"

    def begin(self) -> None:
        self._write(self._read() | {self.stage: {"outcome": "unfinished"}})

    def add(self, **figures: Any) -> None:
        stages = self._read()
        stages[self.stage] |= figures
        self._write(stages)

    def _read(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def _write(self, stages: dict[str, Any]) -> None:
        draft = self.path.with_suffix(".draft")
        draft.write_text(as_json(stages))
        draft.replace(self.path)
