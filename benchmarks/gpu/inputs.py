"""The images, weights and cache of a stage. Each is made once a command, off the clock."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import workload
from benchmarks.speed.building import built_cache
from featcache.settings import BuildSettings
from trainer.config.settings import TrainSettings

_SHARED_OPTIONS = ("backbone", "image_size", "device", "precision")


@dataclass(frozen=True)
class Inputs:
    options: Namespace
    scratch: Path
    images: int
    deadline: float  # by `time.monotonic`, when the stage is killed

    def build_settings(self) -> BuildSettings:
        return BuildSettings(**self._shared())

    def train_settings(self, **flags: Any) -> TrainSettings:
        shared = self._shared()
        return TrainSettings(
            **shared,
            **flags,
            # In another process, so that this one's peak memory and cuDNN's tuning owe it nothing.
            cache=workload.in_new_process(built_cache, self.build_settings()),
            test_domain=min(domain.name for domain in shared["dataset"].iterdir()),
            batch_size=self.options.batch_size,
            eval_every=self.options.eval_every,
            tolerance=workload.NEVER_STOP_EARLY,
        )

    def _shared(self) -> dict[str, Any]:
        return {name: getattr(self.options, name) for name in _SHARED_OPTIONS} | {
            "dataset": self._once(f"images-{self.images}", self._write_images),
            "weights": self.options.weights or self._once("w.safetensors", self._write_weights),
            "cache_dir": self.scratch / f"caches-{self.images}",
        }

    def _once(self, name: str, write: Callable[[Path], Path]) -> Path:
        path = self.scratch / name
        if not path.exists():
            write(self.scratch / f"unfinished-{name}").rename(path)
        return path

    def _write_images(self, root: Path) -> Path:
        if self.options.dataset:
            return workload.copy_sample(self.options.dataset, root, self.images)
        return workload.write_synthetic_images(root, self.images)

    def _write_weights(self, path: Path) -> Path:
        return workload.write_random_weights(self.options.backbone, path)
