"""The geometry of small line charts that share their axes, in SVG's coordinates."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from trainer.reports.curves import Curve

WIDTH, HEIGHT = 260, 160
LEFT, RIGHT, TOP, BOTTOM = 38, 246, 8, 138

_INTERVALS = 5


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start: float  # the coordinates of the first tick and of the last
    end: float

    @classmethod
    def around(cls, values: Collection[float], start: float, end: float, finest: float) -> Self:
        """Ticks at round numbers that enclose the values, `finest` or more apart."""
        low, high = min(values), max(values)
        rough = max((high - low) / _INTERVALS, finest)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls([number * step for number in range(first, last + 1)], start, end)

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def marks(self) -> list[tuple[float, str]]:
        return [(self.at(tick), f"{tick:g}") for tick in self.ticks]


@dataclass(frozen=True)
class Chart:
    """One quantity: a panel for each held-out domain, and in it a line for each row."""

    title: str
    x: Axis
    y: Axis
    panels: dict[str, dict[int, list[tuple[float, float]]]]  # points, by domain and row number


def chart(title: str, panels: dict[str, dict[int, Curve]], scale: float = 1) -> Chart:
    curves = [curve for lines in panels.values() for curve in lines.values()]
    x = Axis.around([0, *map(max, curves)], LEFT, RIGHT, finest=1)
    values = [scale * value for curve in curves for value in curve.values()]
    y = Axis.around(values, BOTTOM, TOP, finest=1e-3 * (max(map(abs, values)) or 1))
    points = {
        domain: {
            number: [(x.at(step), y.at(scale * value)) for step, value in curve.items()]
            for number, curve in lines.items()
        }
        for domain, lines in panels.items()
    }
    return Chart(title, x, y, points)
