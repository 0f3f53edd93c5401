"""Where the files that a run read are now, from any working folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from featcache.cache.pixels import is_reachable
from featcache.datasets.sources import absolute
from trainer.runs.folder import Record, RunError, RunFolder

_PATHS = ("out", "data_dir", "cache_dir", "weights", "anchor_weights", "init", "teacher")


def absolute_paths(settings: Record) -> dict[str, str]:
    """For `settings.json`, which has the paths only as they were typed."""
    typed = _typed_paths(settings)
    return {name: str(absolute(typed[name])) for name in _PATHS if name in typed}


@dataclass(frozen=True)
class RunInputs:
    folder: RunFolder
    settings: Record  # its `settings.json`

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        settings = folder.read_settings()
        if not isinstance(settings.get("given"), dict):
            raise RunError(f"The settings.json of {folder.path} lacks its flags. Copy it again.")
        return cls(folder, settings)

    def recorded(self, name: str) -> str | None:
        """The path of this setting, or None if the run read no such thing."""
        return self._absolute.get(name) or _typed_paths(self.settings).get(name)

    def find(self, name: str) -> Path | None:
        """Where it was, or else where it would be had it moved along with the run."""
        places, out = [], absolute(self.folder.path).parent
        for paths in (self._absolute, _typed_paths(self.settings)):
            if name not in paths:
                continue
            places.append(Path(paths[name]))
            if "out" in paths and Path(paths["out"]).is_absolute() == places[-1].is_absolute():
                places.append(absolute(out / os.path.relpath(paths[name], paths["out"])))
        # A relative path comes last: it was meant for a working folder that may not be this one.
        places.sort(key=lambda place: not place.is_absolute())
        return next(filter(is_reachable, places), None)

    def require(self, name: str, flag: str) -> Path:
        if place := self.find(name):
            return place
        raise RunError(
            f"{self.folder.path} read {self.recorded(name)}, which is not to be found from here. "
            f"Name its place with {flag}."
        )

    @property
    def _absolute(self) -> dict[str, str]:
        """Older runs know at most those of their images and their cache."""
        cache = self.settings.get("cache") or {}
        paths = {"dataset": self.settings.get("source"), "cache": cache.get("absolute_path")}
        paths |= self.settings.get("absolute_paths", {})
        return {name: path for name, path in paths.items() if path}


def _typed_paths(settings: Record) -> dict[str, str]:
    """A cache or a warm start may have named the weights, and the flags not."""
    given = settings["given"]
    paths = {name: given.get(name) for name in ("dataset", *_PATHS)}
    for name in ("weights", "anchor_weights"):
        paths[name] = paths[name] or settings.get(f"{name}_file")
    paths["cache"] = (settings.get("cache") or {}).get("path")
    return {name: path for name, path in paths.items() if path}
