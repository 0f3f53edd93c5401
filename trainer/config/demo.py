"""The settings of `dccl demo`: small enough for two cores and a few minutes."""

from typing import Any

from featcache.settings import BuildSettings
from trainer.config.settings import TrainSettings

_DATA = {"dataset": "Digits", "backbone": "resnet18", "image_size": 32}
_TRAINING = {"steps": 120, "eval_every": 15, "batch_size": 12, "lr": 1e-4}


def demo_settings(out: Any = None, **shared: Any) -> tuple[BuildSettings, TrainSettings]:
    """Both stages' settings, with `shared` ones such as the folders laid over them."""
    training = _DATA | _TRAINING | shared | ({"out": out} if out else {})
    return (
        BuildSettings.from_mapping(_DATA | shared | {"views": 2}),
        TrainSettings.from_mapping(training | {"use_cache": True, "test_domain": "handwritten"}),
    )
