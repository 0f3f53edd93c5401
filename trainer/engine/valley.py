"""SWAD's loss valley (Cha et al. 2021), found as the segments arrive."""

import itertools
from dataclasses import dataclass, field

from torch import Tensor

_CONVERGING = 3
_REACH_BACK = 3
_PATIENCE = 6


@dataclass
class Valley:
    """Holds six segments at most: once the valley starts, two sums stand for all of them."""

    tolerance: float
    seen: int = 0
    recent: list[Tensor] = field(default_factory=list)
    recent_losses: list[float] = field(default_factory=list)
    threshold: float | None = None
    first: int = 0
    last: int = 0
    inside: Tensor | None = None  # the sum of segments first to last
    beyond: Tensor | None = None  # the sum of those since, which join if the loss comes back down

    @property
    def has_ended(self) -> bool:
        return self.threshold is not None and self.seen - 1 - self.last >= _PATIENCE

    def add(self, segment: Tensor, loss: float) -> None:
        self.seen += 1
        if self.threshold is not None:
            self._extend(self.seen - 1, segment, loss <= self.threshold)
            return
        self.first = self.last = self.seen - 1
        self.recent = [*self.recent, segment][-_REACH_BACK - _CONVERGING :]
        self.recent_losses = [*self.recent_losses, loss][-_REACH_BACK - _CONVERGING :]
        floor = self.recent_losses[-_CONVERGING:]
        if len(floor) == _CONVERGING and floor[0] == min(floor):
            self._start((1 + self.tolerance) * sum(floor) / _CONVERGING)

    def mean(self) -> Tensor:
        """Of the valley's segments; with no valley, the last segment."""
        if self.inside is None:
            return self.recent[-1]
        return self.inside / (self.last - self.first + 1)

    def _start(self, threshold: float) -> None:
        self.threshold = threshold
        before = reversed(self.recent_losses[:-_CONVERGING])
        run = len(list(itertools.takewhile(lambda loss: loss <= threshold, before)))
        members = _CONVERGING + max(0, run - 1)
        self.first = self.seen - members
        segments = zip(self.recent[-members:], self.recent_losses[-members:], strict=True)
        for number, (segment, loss) in enumerate(segments, self.first):
            # Rounding can put a flat floor a hair above its own mean.
            self._extend(number, segment, loss <= threshold or number == self.first)
        self.recent, self.recent_losses = [], []

    def _extend(self, number: int, segment: Tensor, is_low: bool) -> None:
        self.beyond = segment if self.beyond is None else self.beyond + segment
        if is_low:
            self.inside = self.beyond if self.inside is None else self.inside + self.beyond
            self.beyond, self.last = None, number
