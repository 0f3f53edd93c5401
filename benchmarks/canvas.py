"""Scores trained models through the canvas, and on images resized just once, as DomainBed's are.

python -m benchmarks.canvas RUN [RUN ...]
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.figures import RESULTS, keep
from featcache.cache.pixels import source_pixels
from featcache.device.transfer import TablePlacement
from featcache.stores.table import Rows
from trainer.models.images import Images, images_for
from trainer.models.loader import load_model
from trainer.models.model import Model
from trainer.models.settings import UseSettings


def both_ways(model: Model, images: Images, groups: Sequence[Rows]) -> dict[str, float]:
    """Accuracies are means over the groups, as a run's validation is over its sources."""
    index = images.index
    # A canvas of the input's own size is rendered unchanged.
    read = source_pixels(index, model.image_size)
    direct = replace(
        images, pixels=TablePlacement(model.runtime.device).table("", read, len(index))
    )

    def are_right(source: Images) -> list[np.ndarray]:
        return [
            source.answers(model, rows).logits.argmax(dim=1).numpy() == index.labels[rows]
            for rows in map(np.sort, groups)
        ]

    ways = {"canvas": are_right(images), "direct": are_right(direct)}
    by_canvas, directly = map(np.concatenate, ways.values())
    return {
        **{f"{way}_percent": 100 * statistics.fmean(map(np.mean, ways[way])) for way in ways},
        "images": len(directly),
        "right_only_by_canvas": int((by_canvas & ~directly).sum()),
        "right_only_directly": int((directly & ~by_canvas).sum()),
    }


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args(words)
    figures = {}
    for run in options.runs:
        model = load_model(run, UseSettings())
        images = images_for(model, UseSettings())
        figures[run.name] = {
            "validation": both_ways(model, images, images.split.validation),
            "held_out": both_ways(model, images, [images.split.test]),
        }
    keep("canvas", {"runs": figures}, model.runtime, options.out)


if __name__ == "__main__":
    main(sys.argv[1:])
