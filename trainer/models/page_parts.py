"""What the pages with pictures share."""

import base64
import io
from collections.abc import Callable

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from featcache.datasets.images import read_if_unchanged
from featcache.datasets.index import Index
from featcache.errors import one_line

_SIDE = 224


def page_environment(folder: str) -> jinja2.Environment:
    """For the templates in that folder of `trainer`, and their style. Users' text stays text."""
    loaders = [jinja2.PackageLoader("trainer", name) for name in (folder, "models")]
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=one_line,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def thumbnail(index: Index, row: int, stored: Callable[[int], NDArray[np.uint8]]) -> str:
    """A JPEG in base64: from its file, or the `stored` canvas where that is gone or changed."""
    facts = index.files[row]
    canvas = read_if_unchanged(index.root / index.paths[row], facts["hash"], _SIDE, index.decoding)
    if canvas is None:
        canvas = stored(row)
    sides = int(facts["width"]), int(facts["height"])
    width, height = (max(1, _SIDE * side // max(sides)) for side in sides)
    file = io.BytesIO()
    Image.fromarray(canvas).resize((width, height)).save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
