"""Which weights a run keeps: SWAD's average, the best checkpoint or average, or the last."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from trainer.engine.learner import Learner
from trainer.engine.valley import Valley

log = logging.getLogger(__name__)


class WeightSum:
    """A running sum of the parameters, as one vector on their device."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]
        self.total = self._parameters[0].new_zeros(sum(map(torch.numel, self._parameters)))
        self.count = 0
        self._pieces = self._laid_out(self.total)

    def add(self) -> None:
        torch._foreach_add_(self._pieces, self._parameters)
        self.count += 1

    def take_mean(self) -> Tensor:
        count = self.count
        return self.take_sum().div_(count)

    def take_sum(self) -> Tensor:
        total = self.total.clone()
        self.total.zero_()
        self.count = 0
        return total

    def current(self) -> Tensor:
        vector = torch.empty_like(self.total)
        torch._foreach_copy_(self._laid_out(vector), self._parameters)
        return vector

    def set_parameters(self, vector: Tensor) -> None:
        torch._foreach_copy_(self._parameters, self._laid_out(vector))

    def state(self) -> dict[str, Any]:
        return {"total": self.total if self.count else None, "count": self.count}

    def restore(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        if self.count:
            self.total.copy_(state["total"])

    def _laid_out(self, vector: Tensor) -> list[Tensor]:
        # With the parameters' own strides: a GPU adds lists in one kernel only when they agree.
        pieces = vector.split([parameter.numel() for parameter in self._parameters])
        return [
            piece.as_strided(parameter.shape, parameter.stride())
            for piece, parameter in zip(pieces, self._parameters, strict=True)
        ]


class Selector(ABC):
    """A segment is the steps between two validations."""

    @property
    def wants_to_stop(self) -> bool:
        return False

    def after_step(self) -> None:  # noqa: B027
        pass

    def validating(self) -> AbstractContextManager[None]:
        """Within this, the model has the weights that are to be validated."""
        return nullcontext()

    @abstractmethod
    def after_validation(self, loss: float, score: float) -> None: ...

    @abstractmethod
    def select(self) -> tuple[int, int]:
        """Put the chosen weights in the model. Gives the first and last segment that they span."""

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None: ...


class WeightAveraging(Selector):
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
        if self._valley.threshold is None:
            log.warning(
                "The validation loss found no valley, so the model is the average of the last "
                "segment alone. More --steps would let it settle."
            )
        self._weights.set_parameters(self._valley.mean())
        return self._valley.first, self._valley.last

    def state(self) -> dict[str, Any]:
        return {"valley": vars(self._valley)} | self._weights.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._valley = Valley(**state["valley"])
        self._weights.restore(state)


class LaterAveraging(WeightAveraging):
    """SWAD, but a run that finds no valley averages all steps from the segment `start` on."""

    def __init__(self, weights: WeightSum, tolerance: float, start: int) -> None:
        super().__init__(weights, tolerance)
        self._start = start
        self._later: Tensor | None = None  # the sum over those steps, until there is a valley
        self._later_steps = 0

    def after_validation(self, loss: float, score: float) -> None:
        if self._valley.seen >= self._start:
            total = self._weights.total
            self._later = total.clone() if self._later is None else self._later.add_(total)
            self._later_steps += self._weights.count
        super().after_validation(loss, score)
        if self._valley.threshold is not None:
            self._later = None

    def select(self) -> tuple[int, int]:
        if self._later is None:
            return super().select()
        self._weights.set_parameters(self._later / self._later_steps)
        return self._start, self._valley.last

    def state(self) -> dict[str, Any]:
        return super().state() | {"later": self._later, "later_steps": self._later_steps}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._later, self._later_steps = state["later"], state["later_steps"]


class BestValidation(Selector):
    def __init__(self, weights: WeightSum) -> None:
        self._weights = weights
        self._scores: list[float] = []
        self._best: Tensor | None = None

    def after_validation(self, loss: float, score: float) -> None:
        if score > max(self._scores, default=-1):
            self._best = self._candidate()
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

    def _candidate(self) -> Tensor:
        return self._weights.current()


class BestAverage(BestValidation):
    """ERM++'s: the running mean of the weights is what validates, and its best is kept."""

    def __init__(self, weights: WeightSum, start: int) -> None:
        super().__init__(weights)
        self._start = start  # the steps that are left out
        self._steps = 0
        self._first = 0  # the segment of the first step that is not
        # Summed a segment at a time: one sum of many thousand steps would round too much.
        self._earlier = torch.zeros_like(weights.total)

    def after_step(self) -> None:
        self._steps += 1
        if self._steps > self._start:
            self._weights.add()

    @contextmanager
    def validating(self) -> Iterator[None]:
        tuned = self._weights.current()
        self._weights.set_parameters(self._candidate())
        try:
            yield
        finally:
            self._weights.set_parameters(tuned)

    def after_validation(self, loss: float, score: float) -> None:
        super().after_validation(loss, score)
        self._first += self._steps <= self._start
        self._earlier += self._weights.take_sum()

    def select(self) -> tuple[int, int]:
        _, last = super().select()
        return min(self._first, last), last

    def state(self) -> dict[str, Any]:
        own = {"steps": self._steps, "first": self._first, "earlier": self._earlier}
        return super().state() | self._weights.state() | own

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._weights.restore(state)
        self._steps, self._first, self._earlier = state["steps"], state["first"], state["earlier"]

    def _candidate(self) -> Tensor:
        if self._steps <= self._start:
            return super()._candidate()
        return (self._earlier + self._weights.total) / (self._steps - self._start)


class Last(Selector):
    def __init__(self) -> None:
        self._segments = 0

    def after_validation(self, loss: float, score: float) -> None:
        self._segments += 1

    def select(self) -> tuple[int, int]:
        return self._segments - 1, self._segments - 1

    def state(self) -> dict[str, Any]:
        return {"segments": self._segments}

    def restore(self, state: dict[str, Any]) -> None:
        self._segments = state["segments"]


def selector_for(learner: Learner, selection: str, *, is_own_data: bool = False) -> Selector:
    if selection == "last":
        return Last()
    # The classifier's statistics are measured anew at the end, but an average validates before.
    statistics = learner.predicting_statistics(with_classifier=selection == "best-average")
    weights = WeightSum([*learner.predicting_parameters(), *statistics])
    recipe = learner.method.recipe
    if selection == "swad" and (is_own_data or recipe.is_partial):
        segments = math.ceil(recipe.steps / recipe.eval_every)
        return LaterAveraging(weights, recipe.tolerance, start=segments // 3)
    if selection == "swad":
        return WeightAveraging(weights, recipe.tolerance)
    if selection == "best-average":
        return BestAverage(weights, learner.method.average_from)
    return BestValidation(weights)
