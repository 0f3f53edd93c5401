"""The built-in Digits: scikit-learn's real handwritten digits, and three rendered domains."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageStat
from sklearn.datasets import load_digits, load_sample_images

from featcache import progress
from featcache.datasets.catalogue import DIGITS_A_CLASS
from featcache.datasets.glyphs import SIDE, glyph
from featcache.durable import placed_whole

SIZE = 40

Colour = tuple[int, ...]
Random = np.random.RandomState  # unlike Generator, its stream is the same in every version


def make_digits(folder: Path) -> None:
    try:
        _write_digits(folder)
    except OSError:
        # Another process may have been first, with the same images.
        if not all((folder / domain).is_dir() for domain in _DOMAINS):
            raise


def _write_digits(folder: Path) -> None:
    total = len(_DOMAINS) * 10 * DIGITS_A_CLASS
    with (
        placed_whole(folder) as partial,
        progress.track("Making Digits", total, "images") as advance,
    ):
        for seed, (domain, render) in enumerate(_DOMAINS.items()):
            random = Random(seed)
            for digit in range(10):
                class_folder = partial / domain / str(digit)
                class_folder.mkdir(parents=True)
                for number in range(DIGITS_A_CLASS):
                    image = render(digit, number, random)
                    image.save(class_folder / f"{number:03}.png", compress_level=1)
                advance(DIGITS_A_CLASS)


def _handwritten(digit: int, number: int, _random: Random) -> Image.Image:
    scans = _scans()[digit]
    # The collection runs writer by writer, so take from the whole of it.
    scan = scans[number * len(scans) // DIGITS_A_CLASS]
    return scan.resize((SIZE, SIZE), Image.Resampling.BICUBIC)


def _printed(digit: int, _number: int, random: Random) -> Image.Image:
    ink, paper = _contrasting(random)
    return _stamp(glyph(digit, random), ink, Image.new("RGB", (SIZE, SIZE), paper), random)


def _outlined(digit: int, _number: int, random: Random) -> Image.Image:
    ink, paper = _contrasting(random)
    body = glyph(digit, random)
    spread = body.filter(ImageFilter.BoxBlur(random.uniform(3, 5))).point(lambda value: 8 * value)
    outline = ImageChops.subtract(spread, body)
    return _stamp(outline, ink, Image.new("RGB", (SIZE, SIZE), paper), random, coarsest=20)


def _over_photograph(digit: int, _number: int, random: Random) -> Image.Image:
    photograph = _photographs()[random.randint(len(_photographs()))]
    side = random.randint(SIZE, 4 * SIZE)
    left, top = (random.randint(length - side) for length in photograph.size)
    box = (left, top, left + side, top + side)
    patch = photograph.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box)
    is_dark = ImageStat.Stat(patch.convert("L")).mean[0] < 110
    return _stamp(glyph(digit, random), _colour(random, light=is_dark), patch, random)


def _stamp(
    mask: Image.Image, ink: Colour, page: Image.Image, random: Random, coarsest: int = 8
) -> Image.Image:
    """Print at a random resolution, from that of a coarse scan up to a sharp one."""
    dots = round(coarsest * (SIDE / 2 / coarsest) ** random.rand() ** 2)
    mask = mask.resize((dots, dots), Image.Resampling.BOX)
    page.paste(ink, mask=mask.resize(page.size, Image.Resampling.BICUBIC))
    return page


def _contrasting(random: Random) -> tuple[Colour, Colour]:
    light_ink = random.rand() < 0.35
    return _colour(random, light=light_ink), _colour(random, light=not light_ink)


def _colour(random: Random, *, light: bool) -> Colour:
    shade = random.randint(0, 110, 3) * random.rand()
    return tuple(round(255 - value if light else value) for value in shade.tolist())


@cache
def _scans() -> dict[int, list[Image.Image]]:
    digits = load_digits()
    dark_on_white = np.rint(255 - digits.images * 255 / 16).astype(np.uint8)
    return {
        digit: [Image.fromarray(scan) for scan in dark_on_white[digits.target == digit]]
        for digit in range(10)
    }


@cache
def _photographs() -> list[Image.Image]:
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


_DOMAINS: dict[str, Callable[[int, int, Random], Image.Image]] = {
    "handwritten": _handwritten,
    "printed": _printed,
    "outlined": _outlined,
    "photographs": _over_photograph,
}
