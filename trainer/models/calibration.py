"""What source validation says of a model's answers: how far to trust one, and when to give none."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

_BINS = 15
_QUANTILES = 1001
_TEMPERATURES = (1e-2, 1e2)
_ROWS_AT_ONCE = 4096  # one copy of DomainNet's validation logits is 150 MB


@dataclass(frozen=True)
class Calibration:
    temperature: float
    largest_logits: list[float]  # of the validation images, at evenly spaced quantiles
    # As many validation images have a `trust` under this as are wrong. Earlier releases lack it.
    trust_threshold: float | None = None

    @classmethod
    def fitted(cls, logits: Tensor, labels: Tensor, largest_logits: Tensor | None = None) -> Self:
        """`largest_logits` is for an ensemble, whose pooled logits have lost their scale."""
        largest = logits.amax(dim=1) if largest_logits is None else largest_logits
        shares = np.linspace(0, 1, min(len(logits), _QUANTILES))
        quantiles = np.quantile(largest.double().numpy(), shares)
        temperature = _best_temperature(logits, labels)
        wrong = int((logits.argmax(dim=1) != labels).sum())
        return cls(temperature, quantiles.tolist(), threshold_of(trust(logits, temperature), wrong))

    def confidences(self, logits: Tensor) -> Tensor:
        return (logits / self.temperature).softmax(dim=1)

    def threshold(self, rate: float) -> float:
        """That share of the validation images has its largest logit under this."""
        return float(np.quantile(self.largest_logits, rate))

    def estimated_accuracy(self, logits: Tensor) -> float:
        """ATC (Garg et al. 2022): the share of the images that are trusted above the threshold."""
        assert self.trust_threshold is not None
        share = float(np.mean(trust(logits, self.temperature) > self.trust_threshold))
        # Few validation images cannot vouch for more than this, even if all were right.
        return min(share, 1 - 1 / (len(self.largest_logits) + 2))


def trust(logits: Tensor, temperature: float) -> NDArray[np.float64]:
    """The score that the estimate of accuracy thresholds: each image's confidence."""
    pieces = (logits[rows].double() / temperature for rows in _pieces(len(logits)))
    return torch.cat([piece.softmax(dim=1).amax(dim=1) for piece in pieces]).numpy()


def threshold_of(scores: NDArray[np.float64], wrong: int) -> float:
    """That many scores lie under it, and at least one: no mistake so far does not mean none."""
    return float(np.quantile(scores, max(wrong, 1) / len(scores)))


def _best_temperature(logits: Tensor, labels: Tensor) -> float:
    """Temperature scaling (Guo et al. 2017), with targets softened as Platt's are.

    With hard targets, a few images that are all right would make every answer certain.
    """
    logits, doubt = logits.float(), 1 / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        return _smoothed_loss(logits, labels, math.exp(log_temperature), doubt)

    return math.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x)


def _smoothed_loss(logits: Tensor, labels: Tensor, temperature: float, smoothing: float) -> float:
    """`F.cross_entropy` with label smoothing, in its order of sums, but with no whole copies."""
    of_label, of_all = torch.empty(len(logits), 1), torch.empty(len(logits))
    for rows in _pieces(len(logits)):
        log_probabilities = (logits[rows] / temperature).log_softmax(dim=1)
        of_label[rows] = log_probabilities.gather(1, labels[rows, None])
        of_all[rows] = log_probabilities.sum(dim=1)
    hard, uniform = F.nll_loss(of_label, torch.zeros_like(labels)), -of_all.mean()
    return ((1 - smoothing) * hard + uniform * (smoothing / logits.shape[1])).item()


def calibration_errors(
    calibration: Calibration | None, logits: Tensor, labels: Tensor, prefix: str = ""
) -> dict[str, float | None]:
    """Of the probabilities, and of the confidences that the temperature makes of them."""

    def error(probabilities: Callable[[Tensor], Tensor]) -> float:
        tops = [probabilities(logits[rows]).max(dim=1) for rows in _pieces(len(logits))]
        stated = torch.cat([top.values for top in tops])
        predictions = torch.cat([top.indices for top in tops])
        return calibration_error(stated, predictions == labels)

    before = error(lambda piece: piece.softmax(dim=1))
    after = error(calibration.confidences) if calibration else None
    return {f"{prefix}error_before": before, f"{prefix}error_after": after}


def calibration_error(stated: Tensor, is_right: Tensor) -> float:
    """ECE: the mean gap between stated and real accuracy, over bins of equal width."""
    bins = torch.bucketize(stated, torch.linspace(0, 1, _BINS + 1)[1:-1])
    gaps = torch.bincount(bins, stated.double() - is_right.double())
    return gaps.abs().sum().item() / len(stated)


def _pieces(count: int) -> list[slice]:
    return [slice(start, start + _ROWS_AT_ONCE) for start in range(0, count, _ROWS_AT_ONCE)]
