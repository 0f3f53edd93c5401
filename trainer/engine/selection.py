"""The two ways to select: SWAD's average, and the best checkpoint."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.engine.learner import Learner
from trainer.engine.valley import Valley

log = logging.getLogger(__name__)


class WeightSum:
    """A running sum of the parameters, as one vector on their device."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]
        self.total = self._parameters[0].new_zeros(sum(map(torch.numel, self._parameters)))
        self.count = 0
        self._pieces = self._laid_out(self.total)

    def add(self) -> None:
        torch._foreach_add_(self._pieces, self._parameters)
        self.count += 1

    def take_mean(self) -> Tensor:
        mean = self.total / self.count
        self.total.zero_()
        self.count = 0
        return mean

    def set_parameters(self, vector: Tensor) -> None:
        torch._foreach_copy_(self._parameters, self._laid_out(vector))

    def _laid_out(self, vector: Tensor) -> list[Tensor]:
        # With the parameters' own strides: a GPU adds lists in one kernel only when they agree.
        pieces = vector.split([parameter.numel() for parameter in self._parameters])
        return [
            piece.as_strided(parameter.shape, parameter.stride())
            for piece, parameter in zip(pieces, self._parameters, strict=True)
        ]


class WeightAveraging:
    def __init__(self, weights: WeightSum, tolerance: float) -> None:
        self._weights = weights
        self._valley = Valley(tolerance)

    @property
    def wants_to_stop(self) -> bool:
        return self._valley.has_ended

    def after_step(self) -> None:
        self._weights.add()

    def after_validation(self, loss: float, score: float) -> None:
        self._valley.add(self._weights.take_mean(), loss)

    def select(self) -> tuple[int, int]:
        """Put the chosen weights in the model. Gives the first and last segment that they span."""
        if self._valley.threshold is None:
            log.warning(
                "The validation loss found no valley, so the model is the average of the last "
                "segment alone. More --steps would let it settle."
            )
        self._weights.set_parameters(self._valley.mean())
        return self._valley.first, self._valley.last

    def state(self) -> dict[str, Any]:
        count = self._weights.count
        total = self._weights.total if count else None
        return {"valley": vars(self._valley), "total": total, "count": count}

    def restore(self, state: dict[str, Any]) -> None:
        self._valley = Valley(**state["valley"])
        self._weights.count = state["count"]
        if state["count"]:
            self._weights.total.copy_(state["total"])


class BestValidation:
    wants_to_stop = False

    def __init__(self, weights: WeightSum) -> None:
        self._weights = weights
        self._scores: list[float] = []
        self._best: Tensor | None = None

    def after_step(self) -> None:
        pass

    def after_validation(self, loss: float, score: float) -> None:
        if score > max(self._scores, default=-1):
            self._weights.add()
            self._best = self._weights.take_mean()
        self._scores.append(score)

    def select(self) -> tuple[int, int]:
        assert self._best is not None
        self._weights.set_parameters(self._best)
        segment = self._scores.index(max(self._scores))
        return segment, segment

    def state(self) -> dict[str, Any]:
        return {"scores": self._scores, "best": self._best}

    def restore(self, state: dict[str, Any]) -> None:
        self._scores, self._best = state["scores"], state["best"]


Selector = WeightAveraging | BestValidation


def selector_for(learner: Learner, selection: str) -> Selector:
    weights = WeightSum(learner.predicting_parameters())
    if selection == "swad":
        return WeightAveraging(weights, learner.method.recipe.tolerance)
    return BestValidation(weights)
