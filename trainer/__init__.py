"""Stage two: methods, the loop, sweeps and reports.

The names in `__all__` are the public API, and keep working from release to release. All else in
this package may change. They load on first use, as torch takes seconds to import.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.config.settings import TrainSettings
    from trainer.engine.run import train
    from trainer.methods import *  # noqa: F403
    from trainer.models.predict import Predictor

__all__ = ["Predictor", "TrainSettings", "train"]
__all__ += ["Batch", "Encode", "Method", "Needs", "Optimizers", "Recipe", "Sizes", "option"]  # noqa: F405
__all__ += ["Dccl", "DcclPaper", "Erm", "Miro", "Pcl", "SelfContrast", "Swad", "projection_head"]  # noqa: F405

_HOMES = {"TrainSettings": "config.settings", "train": "engine.run"}
_HOMES["Predictor"] = "models.predict"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'methods')}"), name)
