"""An evaluation as one page that needs nothing else: its pictures are in it."""

import base64
import io
from pathlib import Path

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from featcache.datasets.images import read_if_unchanged
from featcache.errors import one_line
from featcache.text import percent
from trainer.models.images import Images, LabelledAnswers
from trainer.runs.folder import Record

_PICTURES = 48
_SIDE = 224
_WIDEST_MATRIX = 40


def render_page(
    labelled: LabelledAnswers,
    evaluation: Record,
    lines: list[Record],
    remarks: list[str],
    warnings: list[str],
    commonest: list[tuple[str, str, int]],
) -> str:
    def gallery(among: NDArray[np.bool_]) -> Record:
        pictures = []
        for place in labelled.by_confidence(among)[:_PICTURES].tolist():
            row = int(labelled.rows[place])
            picture = {
                "name": labelled.images.index.paths[row],
                "data": _thumbnail(labelled.images, row),
                "likeliest": labelled.model.classes[labelled.predictions[place]],
            }
            pictures.append(lines[place] | picture)
        return {"count": int(among.sum()), "pictures": pictures}

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer", "models"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=one_line,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment.get_template("page.html.jinja").render(
        evaluation=evaluation,
        model=Path(evaluation["run"]).resolve().name,
        remarks=remarks,
        warnings=warnings,
        has_matrix=len(evaluation["classes"]) <= _WIDEST_MATRIX,
        commonest=commonest,
        mistakes=gallery(labelled.is_mistake),
        unknowns=gallery(~labelled.is_known),
    )


def _thumbnail(images: Images, row: int) -> str:
    """From its file, or from a cache's smaller canvas where the file is gone or changed."""
    index, facts = images.index, images.index.files[row]
    canvas = read_if_unchanged(index.root / index.paths[row], facts["hash"], _SIDE, index.decoding)
    if canvas is None:
        canvas = images.pixels(np.array([row]))[0].cpu().numpy()
    sides = int(facts["width"]), int(facts["height"])
    width, height = (max(1, _SIDE * side // max(sides)) for side in sides)
    file = io.BytesIO()
    Image.fromarray(canvas).resize((width, height)).save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
