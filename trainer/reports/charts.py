"""The geometry of line charts that share their axes, in SVG's coordinates."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from trainer.reports.curves import Curve, Plot

_INTERVALS = 6  # between ticks, at most
_LEFT, _RIGHT, _TOP, _BOTTOM = 38, 16, 8, 22  # margins


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float  # the coordinates of those two
    end: float
    marked: dict[float, str] = field(default_factory=dict)  # in place of round numbers

    def at(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The coordinate and text of each round number within the axis."""
        if self.marked:
            return [(self.at(value), text) for value, text in self.marked.items()]
        rough = (self.high - self.low) / _INTERVALS
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        numbers = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.at(number * step), f"{number * step:g}") for number in numbers]


@dataclass(frozen=True)
class Trace:
    number: int  # of its row
    points: list[tuple[float, float]]
    is_covered: bool  # by a later one, as ERM is by SWAD: they differ only in selection


@dataclass(frozen=True)
class Chart:
    """One quantity: a panel for each held-out domain, and in it a trace for each row."""

    title: str
    size: tuple[int, int]  # of a panel
    x: Axis
    y: Axis
    panels: dict[str, list[Trace]]


def draw(plot: Plot, size: tuple[int, int]) -> Chart:
    (width, height), panels, scale = size, plot.panels, plot.scale
    curves = [curve for lines in panels.values() for curve in lines.values()]
    left, right = _span(plot.ticks) if plot.ticks else (0, max(_INTERVALS, *map(max, curves)))
    x = Axis(left, right, _LEFT, width - _RIGHT, plot.ticks)
    low, high = _span([scale * value for curve in curves for value in curve.values()])
    y = Axis(low, high, height - _BOTTOM, _TOP)

    def traces(lines: dict[int, Curve]) -> list[Trace]:
        return [
            Trace(
                number,
                [(x.at(step), y.at(scale * value)) for step, value in curve.items()],
                any(later > number and _begin_alike(curve, lines[later]) for later in lines),
            )
            for number, curve in lines.items()
        ]

    return Chart(plot.title, size, x, y, {name: traces(lines) for name, lines in panels.items()})


def _span(values: Collection[float]) -> tuple[float, float]:
    """With a margin, which a flat line needs too."""
    low, high = min(values), max(values)
    margin = max(0.04 * (high - low), 0.001 * abs(high)) or 1
    return low - margin, high + margin


def _begin_alike(first: Curve, second: Curve) -> bool:
    """SWAD may stop early, so lengths can differ."""
    return all(a == b for a, b in zip(first.items(), second.items(), strict=False))
