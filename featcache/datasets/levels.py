"""The range of an image's values: where white lies, and what is left to see."""

from collections.abc import Iterable
from enum import Enum
from typing import Literal, NamedTuple

from featcache.datasets.index import Decoding
from featcache.text import counted, some

# Sensors store this many bits in 16, and say so nowhere in the file.
_WHITES: dict[Decoding, int] = {
    "viewer-8bit": 2**8 - 1,
    "viewer-10bit": 2**10 - 1,
    "viewer-12bit": 2**12 - 1,
    "viewer-14bit": 2**14 - 1,
}
_DARK = 64  # of 255: the most that 14 bits in 16 come to
_NARROW = 32


class Flaw(Enum):
    """Why the network would see little of an image that can be read, and the remedy."""

    FLAT = ("of one flat colour", "Unless they are meant to be blank, replace or remove them.")
    FAINT = (
        "using little of the range from black to white",
        "Unless they are meant to be so faint, rescale them to 0-255.",
    )
    NEGATIVE = ("with values below zero, which turn black", "To keep those, rescale them to 0-255.")

    def warning(self, paths: list[str]) -> str:
        what, remedy = self.value
        return f"Found {counted(len(paths), 'image')} {what}: {some(paths, 100)}. {remedy}"


class Levels(NamedTuple):
    """The least and the greatest value. An integer or a float is one band of over 8 bits."""

    kind: Literal["byte", "integer", "float"]
    low: float
    high: float
    is_flat: bool

    def white(self, decoding: Decoding) -> float:
        usual = {"byte": 255, "integer": _WHITES.get(decoding, 2**16 - 1), "float": 1}[self.kind]
        return max(float(usual), self.high)

    def flaw(self, decoding: Decoding) -> Flaw | None:
        low, high = (round(value * 255 / self.white(decoding)) for value in (self.low, self.high))
        if self.is_flat:
            return Flaw.FLAT
        if decoding == "plain":  # a benchmark's night shots are as they should be
            return None
        if low < -_NARROW / 8:
            return Flaw.NEGATIVE
        return Flaw.FAINT if high <= _DARK or high - low < _NARROW else None


def fitted_decoding(decoding: Decoding, levels: Iterable[Levels]) -> Decoding:
    """One white for a whole dataset, so that a darker image stays the darker one."""
    peak = max((image.high for image in levels if image.kind == "integer"), default=None)
    if decoding == "plain" or peak is None:
        return decoding
    return next((name for name, white in _WHITES.items() if peak <= white), "viewer")
