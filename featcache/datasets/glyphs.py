"""The ten digits as masks of ink, from Pillow's built-in typeface and a single-line one."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

SIDE = 96

# Each digit's forms, as strokes parted by "|". A point is two figures: x and y on a 0-9 grid.
# Strokes are rounded off, so a point given twice makes a corner.
_SINGLE_LINE = {
    0: ["40 10 04 19 49 89 94 80 40", "50 21 05 29 59 88 94 70 40"],
    1: ["50 49", "14 60 60 69", "22 50 50 59|19 99"],
    2: ["12 20 70 83 46 09 09 99", "11 40 71 64 19 19 48 99"],
    3: ["11 40 80 83 34 34 95 98 49 08", "10 80 80 34 34 95 88 49 18"],
    4: ["60 06 06 96|60 69", "20 05 16 95|71 69", "40 05 06 95|83 59"],
    5: ["80 10 10 14 14 63 95 88 49 08", "90 20 20 04 04 74 87 59 19"],
    6: ["70 30 04 08 49 98 95 44 06", "50 22 06 29 79 97 75 16"],
    7: ["00 90 90 39", "10 80 80 39|25 95", "11 40 80 80 64 39|15 94"],
    8: ["44 12 10 80 82 44 06 09 99 96 44", "81 50 00 13 76 79 19 16 73 81"],
    9: ["83 55 04 01 40 90 95 88 49 18", "81 40 01 04 45 82 81 81 79", "83 34 12 30 80 96 89 19"],
}


def glyph(digit: int, random: np.random.RandomState) -> Image.Image:
    """The digit in white on black, in a random face, weight, slant, size and place."""
    sheet = Image.new("L", (2 * SIDE, 2 * SIDE))
    draw = _typeset if random.rand() < 0.3 else _plot
    draw(ImageDraw.Draw(sheet), digit, random)
    slant = random.uniform(-0.2, 0.3)
    sheet = sheet.transform(sheet.size, Image.Transform.AFFINE, (1, slant, -slant * SIDE, 0, 1, 0))

    ink = sheet.crop(sheet.getbbox())
    height = round(SIDE * random.uniform(0.7, 0.96))
    width = min(round(height * ink.width / ink.height * random.uniform(0.85, 1.1)), SIDE)
    left = round((SIDE - width) * random.uniform(0.35, 0.65))
    top = round((SIDE - height) * random.uniform(0.3, 0.7))
    mask = Image.new("L", (SIDE, SIDE))
    mask.paste(ink.resize((width, height), Image.Resampling.BILINEAR), (left, top))
    return mask


def _typeset(pen: ImageDraw.ImageDraw, digit: int, random: np.random.RandomState) -> None:
    font = ImageFont.load_default(SIDE * 1.3)
    pen.text((SIDE, SIDE), str(digit), 255, font, anchor="mm", stroke_width=random.randint(1, 7))


def _plot(pen: ImageDraw.ImageDraw, digit: int, random: np.random.RandomState) -> None:
    forms = _SINGLE_LINE[digit]
    weight = random.randint(10, 36 if digit == 1 else 24)
    wobble = random.normal(0, 0.3, (10, 10, 2))  # by grid point, so that strokes still meet
    for stroke in forms[random.randint(len(forms))].split("|"):
        grid = np.array([(int(x), int(y)) for x, y in map(tuple, stroke.split())])
        points = (grid + wobble[grid[:, 0], grid[:, 1]] - 4.5) * (0.075, 0.11) * SIDE + SIDE
        line = [(x, y) for x, y in _rounded(points).tolist()]
        pen.line(line, 255, weight)
        for point in line:
            pen.circle(point, weight / 2, 255)


def _rounded(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Chaikin's corner cutting, keeping both ends."""
    for _ in range(2):
        starts, ends = points[:-1], points[1:]
        cuts = np.stack([0.75 * starts + 0.25 * ends, 0.25 * starts + 0.75 * ends], axis=1)
        points = np.concatenate([points[:1], cuts.reshape(-1, 2), points[-1:]])
    return points
