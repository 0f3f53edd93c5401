"""The paper's figures, for a row that ran with the paper's settings and for no other."""

import functools
import tomllib
from collections.abc import Collection
from importlib import resources

from featcache.backbones.description import full_name
from featcache.datasets.catalogue import CATALOGUE
from trainer.reports.table import MACRO_F1, MEAN, WORST, Column
from trainer.runs.folder import Record
from trainer.runs.run import Run

SOURCE = "Wei et al., KDD 2025"

_IMAGE_SIZE = 224
_SUMMARIES = {"mean": MEAN, "worst": WORST, "macro_f1": MACRO_F1}


def published_for(run: Run, published_weights: Collection[str]) -> dict[Column, float]:
    weights = filter(None, (run.setup["weights_hash"], run.setup["anchor_weights_hash"]))
    if not (
        _has_whole_benchmark(run)
        and run.setup["image_size"] == _IMAGE_SIZE
        and all(its in published_weights for its in weights)
    ):
        return {}
    ours = {name: run.setup[name] for name in ("algorithm", "backbone", "protocol")}
    ours["departures"] = _departures(run)
    found = {}
    for figure in _figures():
        if all(figure[name] == value for name, value in ours.items()):
            for domain, percent in figure.get("domains", {}).get(run.benchmark, {}).items():
                found[Column(domain, is_domain=True)] = percent
            for name, summary in _SUMMARIES.items():
                if run.benchmark in figure.get(name, {}):
                    found[summary] = figure[name][run.benchmark]
    return found


def _has_whole_benchmark(run: Run) -> bool:
    known = CATALOGUE.get(run.benchmark or "")
    return known is not None and (run.images, len(run.domains)) == (known.images, known.domains)


def _departures(run: Run) -> Record:
    departures = dict(run.departures)
    departures.pop("gt_view", None)  # the paper says one view, and its program takes the other
    departures.pop("track_test", None)  # only adds a curve
    if name := departures.get("anchor_backbone"):
        departures["anchor_backbone"] = full_name(name)
    return departures


@functools.cache
def _figures() -> list[Record]:
    file = resources.files("trainer.reports") / "published.toml"
    data = tomllib.loads(file.read_text(encoding="utf-8"))
    return [data["defaults"] | figure for figure in data["figure"]]
