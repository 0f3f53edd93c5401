"""Tiny datasets in which a class is a shape and a domain is a colour."""

import numpy as np
from PIL import Image, ImageDraw

DOMAINS = {"blue": (40, 60, 220), "green": (30, 200, 70), "red": (220, 50, 40)}
CLASSES = ("bar", "disc", "post")


def picture(shape, colour, rng):
    width, height = rng.integers(28, 44, 2).tolist()
    image = Image.fromarray(rng.integers(0, 70, (height, width, 3), np.uint8))
    x, y = (width // 2 + int(rng.integers(-3, 4)), height // 2 + int(rng.integers(-3, 4)))
    across, down = {"bar": (12, 2), "disc": (8, 8), "post": (2, 12)}[shape]
    ImageDraw.Draw(image).ellipse((x - across, y - down, x + across, y + down), fill=colour)
    return image


def write_dataset(root, per_class=6, seed=0):
    """`root/<domain>/<class>/<number>.png`: nine times `per_class` images."""
    rng = np.random.default_rng(seed)
    for domain, colour in DOMAINS.items():
        for shape in CLASSES:
            folder = root / domain / shape
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(per_class):
                picture(shape, colour, rng).save(folder / f"{number:03}.png")
    return root
