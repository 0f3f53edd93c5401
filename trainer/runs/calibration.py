"""What source validation says of a model's answers: how far to trust one, and when to give none."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

_BINS = 15
_QUANTILES = 1001
_TEMPERATURES = (1e-2, 1e2)


@dataclass(frozen=True)
class Calibration:
    temperature: float
    largest_logits: list[float]  # of the validation images, at evenly spaced quantiles

    @classmethod
    def fitted(cls, logits: Tensor, labels: Tensor, largest_logits: Tensor | None = None) -> Self:
        """`largest_logits` is for an ensemble, whose pooled logits have lost their scale."""
        largest = logits.amax(dim=1) if largest_logits is None else largest_logits
        shares = np.linspace(0, 1, min(len(logits), _QUANTILES))
        quantiles = np.quantile(largest.double().numpy(), shares)
        return cls(_best_temperature(logits, labels), quantiles.tolist())

    def confidences(self, logits: Tensor) -> Tensor:
        return (logits / self.temperature).softmax(dim=1)

    def threshold(self, rate: float) -> float:
        """That share of the validation images has its largest logit under this."""
        return float(np.quantile(self.largest_logits, rate))


def _best_temperature(logits: Tensor, labels: Tensor) -> float:
    """Temperature scaling (Guo et al. 2017), with targets softened as Platt's are.

    With hard targets, a few images that are all right would make every answer certain.
    """
    logits, doubt = logits.float(), 1 / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        return F.cross_entropy(scaled, labels, label_smoothing=doubt).item()

    return math.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x)


def calibration_errors(
    calibration: Calibration | None, logits: Tensor, labels: Tensor, prefix: str = ""
) -> dict[str, float | None]:
    """Of the probabilities, and of the confidences that the temperature makes of them."""
    before = calibration_error(logits.softmax(dim=1), labels)
    after = calibration_error(calibration.confidences(logits), labels) if calibration else None
    return {f"{prefix}error_before": before, f"{prefix}error_after": after}


def calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    """ECE: the mean gap between stated and real accuracy, over bins of equal width."""
    stated, predictions = probabilities.max(dim=1)
    bins = torch.bucketize(stated, torch.linspace(0, 1, _BINS + 1)[1:-1])
    gaps = torch.bincount(bins, stated.double() - (predictions == labels).double())
    return gaps.abs().sum().item() / len(labels)
