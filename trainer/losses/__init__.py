"""One loss a file. All take and give float32. The names in `__all__` are public API."""

from trainer.losses.contrast import same, supervised_contrast
from trainer.losses.generative import GenerativeLoss
from trainer.losses.info_nce import info_nce
from trainer.losses.proxy import positive_alignment, proxy_contrast
from trainer.losses.transformation import Variances, gaussian_transformation

__all__ = [
    "GenerativeLoss",
    "Variances",
    "gaussian_transformation",
    "info_nce",
    "positive_alignment",
    "proxy_contrast",
    "same",
    "supervised_contrast",
]
