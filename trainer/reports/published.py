"""The paper's figures, beside a row that ran with the paper's settings, or as rows of their own."""

import dataclasses
import functools
import tomllib
from collections.abc import Collection, Iterator
from importlib import resources

from featcache.backbones.description import full_name
from featcache.datasets.catalogue import CATALOGUE
from trainer.reports.labels import phrase
from trainer.reports.methods import APPENDIX_VARIANTS, TERMS, backbone_name, method_name
from trainer.reports.metrics import ACCURACY, WORST_DOMAIN, Metric
from trainer.reports.table import (
    MACRO_F1,
    MEAN,
    WORST,
    Column,
    PublishedRow,
    ReportRow,
    TableLayout,
)
from trainer.runs.folder import Record
from trainer.runs.run import Run

SOURCE = "Wei et al., KDD 2025"

_IMAGE_SIZE = 224
_VARIANTS = ("self-contrast", *APPENDIX_VARIANTS)
_SUMMARIES = {"mean": MEAN, "worst": WORST, "macro_f1": MACRO_F1}


def published_for(
    run: Run, published_weights: Collection[str], draws: int | None = None
) -> PublishedRow | None:
    """The paper's row of these settings. With `draws`, that of a search from them."""
    hashes = filter(None, (run.setup["weights_hash"], run.setup["anchor_weights_hash"]))
    if not (
        _has_whole_benchmark(run)
        and run.setup["image_size"] == _IMAGE_SIZE
        and all(weights in published_weights for weights in hashes)
        and not {"teacher", "model_labelled"} & run.setup.keys()
    ):
        return None
    for figure in _figures():
        if _is_of(figure, run) and draws in (None, figure["draws"]):
            columns = _columns(figure, run)
            if columns:
                return _quoted(figure, columns)
    return None


def quoted_beside(rows: list[ReportRow]) -> list[PublishedRow]:
    """The paper's methods on this benchmark, and those of its variants that the table has."""
    runs = [row.description.example for row in rows]
    shown = [row.description.example for row in rows if row.published]
    ratios = {1.0, *(run.setup.get("label_ratio") for run in runs)}
    backbones = {_data()["defaults"]["backbone"], *(run.setup["backbone"] for run in runs)}
    quoted = []
    for figure in _figures():
        algorithm, departures = figure["algorithm"], figure["departures"]
        is_variant = departures.keys() - {"label_ratio"} or algorithm in _VARIANTS
        columns = _columns(figure, runs[0])
        if (
            columns
            and (not is_variant or any(_has_variant(run, figure) for run in runs))
            and figure["backbone"] in backbones
            and departures.get("label_ratio", 1.0) in ratios
            and not any(_is_of(figure, run) for run in shown)
        ):
            quoted.append(_quoted(figure, columns))
    return quoted


def comparable(
    row: PublishedRow | None, layout: TableLayout, metric: Metric | None
) -> PublishedRow | None:
    """Less the figures of another metric than the table's, or over other domains."""
    if row is None:
        return None

    def fits(column: Column) -> bool:
        if column.is_domain:  # which the paper gives as accuracy
            return column in layout.columns and metric in (None, ACCURACY, WORST_DOMAIN)
        is_of_metric = metric is ACCURACY if column == MEAN else column in layout.columns
        return not layout.unswept and (metric is None or is_of_metric)

    figures = {column: figure for column, figure in row.published.items() if fits(column)}
    return dataclasses.replace(row, published=figures) if figures else None


def _quoted(figure: Record, columns: dict[Column, float]) -> PublishedRow:
    others = (phrase(*pair) for pair in figure["departures"].items() if pair[0] not in TERMS)
    label = ", ".join([_method_of(figure), backbone_name(figure["backbone"]), *others])
    return PublishedRow(label, columns, tuple(figure["caveats"]))


def _method_of(figure: Record) -> str:
    return method_name(dict.fromkeys(TERMS, True) | figure["departures"] | figure)


def _has_variant(run: Run, figure: Record) -> bool:
    has_departures: bool = figure["departures"].items() <= _departures(run).items()
    return has_departures and method_name(run.setup) == _method_of(figure)


def _is_of(figure: Record, run: Run) -> bool:
    is_same_model = all(figure[name] == run.setup[name] for name in ("algorithm", "backbone"))
    return is_same_model and figure["departures"] == _departures(run)


def _columns(figure: Record, run: Run) -> dict[Column, float]:
    if figure["protocol"] != run.protocol:
        return {}
    domains = figure.get("domains", {}).get(run.benchmark, {})
    found = {Column(domain, is_domain=True): percent for domain, percent in domains.items()}
    return found | {
        summary: figure[name][run.benchmark]
        for name, summary in _SUMMARIES.items()
        if run.benchmark in figure.get(name, {})
    }


def _has_whole_benchmark(run: Run) -> bool:
    known = CATALOGUE.get(run.benchmark or "")
    return known is not None and (run.images, len(run.domains)) == (known.images, known.domains)


def _departures(run: Run) -> Record:
    departures = dict(run.departures)
    departures.pop("gt_view", None)  # the paper says one view, and its program takes the other
    departures.pop("track_test", None)  # only adds a curve
    if departures.get("anchor_backbone"):
        departures["anchor_backbone"] = full_name(departures["anchor_backbone"])
    return departures


@functools.cache
def _data() -> Record:
    file = resources.files("trainer.reports") / "published.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def _figures() -> Iterator[Record]:
    for figure in _data()["figure"]:
        caveats = [caveat for caveat in _data()["caveat"] if figure["algorithm"] in caveat["of"]]
        texts = [caveat["text"] for caveat in caveats]
        draws = max((caveat.get("draws", 0) for caveat in caveats), default=0)
        yield _data()["defaults"] | figure | {"caveats": texts, "draws": draws}
