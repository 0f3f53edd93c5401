"""An evaluation as one page that needs nothing else: its pictures are in it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featcache.stores.table import Rows
from trainer.models import wording
from trainer.models.images import LabelledAnswers
from trainer.models.page_parts import page_environment, thumbnail
from trainer.runs.folder import Record

_PICTURES = 48
_MISTAKES = 30
_WIDEST_MATRIX = 40


def render_page(
    labelled: LabelledAnswers,
    evaluation: Record,
    lines: list[Record],
    warnings: list[str],
    sample: Rows | None,
) -> str:
    images = labelled.images

    def stored(row: int) -> NDArray[np.uint8]:
        return images.pixels(np.array([row]))[0].cpu().numpy()

    def picture(row: int) -> Record:
        return {"name": images.index.paths[row], "data": thumbnail(images.index, row, stored)}

    def gallery(among: NDArray[np.bool_]) -> Record:
        pictures = []
        for place in labelled.by_confidence(among)[:_PICTURES].tolist():
            likeliest = {"likeliest": labelled.model.classes[labelled.predictions[place]]}
            pictures.append(lines[place] | picture(int(labelled.rows[place])) | likeliest)
        return {"count": int(among.sum()), "pictures": pictures}

    return (
        page_environment("models")
        .get_template("page.html.jinja")
        .render(
            evaluation=evaluation,
            model=Path(evaluation["run"]).resolve().name,
            headline=wording.headline(evaluation),
            remarks=[*wording.summary(evaluation), *wording.remarks(evaluation)],
            tables=list(wording.tables(evaluation)),
            warnings=warnings,
            has_matrix=len(evaluation["classes"]) <= _WIDEST_MATRIX,
            commonest=wording.commonest_mistakes(evaluation, _MISTAKES),
            mistakes=gallery(labelled.is_mistake),
            unknowns=gallery(~labelled.is_known) if sample is None else None,
            sample=[] if sample is None else [picture(row) for row in sample.tolist()],
        )
    )
