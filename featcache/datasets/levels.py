"""The range of an image's values: where white lies, and what is left to see."""

from collections.abc import Collection
from enum import Enum
from typing import Literal, NamedTuple, cast

from featcache.datasets.index import Decoding
from featcache.text import counted, some

# Sensors store this many bits in 16, and say so nowhere in the file.
_WHITES: dict[Decoding, int] = {
    "viewer-8bit": 2**8 - 1,
    "viewer-10bit": 2**10 - 1,
    "viewer-12bit": 2**12 - 1,
    "viewer-14bit": 2**14 - 1,
}
_MIN_IS_WHITE = "-min-is-white"
_DARK = 64  # of 255: the most that 14 bits in 16 come to
_NARROW = 32


class Flaw(Enum):
    """Why the network would see little of an image that can be read, and the remedy."""

    FLAT = ("of one flat colour", "Unless they are meant to be blank, replace or remove them.")
    FAINT = (
        "using little of the range from black to white",
        "Unless they are meant to be so faint, rescale them to 0-255.",
    )
    NEGATIVE = (
        "with values below zero, which count as zero",
        "To keep those, rescale them to 0-255.",
    )

    def warning(self, paths: list[str]) -> str:
        what, remedy = self.value
        return f"Found {counted(len(paths), 'image')} {what}: {some(paths, 100)}. {remedy}"


class Levels(NamedTuple):
    """The least and the greatest value. An integer or a float is one band of over 8 bits."""

    kind: Literal["byte", "integer", "float"]
    low: float
    high: float
    is_flat: bool
    min_is_white: bool = False  # as a TIFF may declare; Pillow itself heeds that up to 8 bits

    def white(self, decoding: Decoding) -> float:
        """The top of the range, which is black where `is_inverted`."""
        integer = _WHITES.get(range_of(decoding), 2**16 - 1)
        return max(float({"byte": 255, "integer": integer, "float": 1}[self.kind]), self.high)

    def is_inverted(self, decoding: Decoding) -> bool:
        return self.min_is_white and heeds_min_is_white(decoding)

    def flaw(self, decoding: Decoding) -> Flaw | None:
        low, high = (round(value * 255 / self.white(decoding)) for value in (self.low, self.high))
        if self.is_flat:
            return Flaw.FLAT
        if decoding == "plain":  # a benchmark's night shots are as they should be
            return None
        if low < -_NARROW / 8:
            return Flaw.NEGATIVE
        if self.is_inverted(decoding):
            low, high = 255 - high, 255 - low
        return Flaw.FAINT if high <= _DARK or high - low < _NARROW else None


def fitted_decoding(decoding: Decoding, levels: Collection[Levels]) -> Decoding:
    """One white for a whole dataset, so that a darker image stays the darker one."""
    if decoding == "plain":
        return decoding
    peak = max((image.high for image in levels if image.kind == "integer"), default=None)
    if peak is not None:
        decoding = next((name for name, white in _WHITES.items() if peak <= white), "viewer")
    # Only such a dataset gets the other name, so all others keep their caches and their runs.
    if any(image.min_is_white for image in levels):
        return with_min_is_white(decoding)
    return decoding


def range_of(decoding: Decoding) -> Decoding:
    return cast(Decoding, decoding.removesuffix(_MIN_IS_WHITE))


def is_partial_range(decoding: Decoding) -> bool:
    return range_of(decoding) in _WHITES


def with_min_is_white(decoding: Decoding) -> Decoding:
    return cast(Decoding, range_of(decoding) + _MIN_IS_WHITE)


def heeds_min_is_white(decoding: str) -> bool:
    return decoding.endswith(_MIN_IS_WHITE)
