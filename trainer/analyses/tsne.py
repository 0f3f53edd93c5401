"""t-SNE of several embeddings of the same images, side by side."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import NDArray
from sklearn.manifold import TSNE

from featcache.errors import DatasetError, SettingsError, one_line
from featcache.stores.table import Rows
from trainer.analyses.embedders import Embedder, at_most, open_embedder
from trainer.analyses.figures import check_suffix, drawing, wrapped
from trainer.data.splits import named_domain
from trainer.models.settings import UseSettings
from trainer.reports.labels import phrase
from trainer.reports.methods import method_name
from trainer.runs.folder import Record

log = logging.getLogger(__name__)

_COLOURS = 10
_MARKERS = "o^sDvPX*"
_PERPLEXITY = 30
_TITLE_WIDTH = 36


def draw_tsne(
    paths: Sequence[Path],
    out: Path,
    settings: UseSettings,
    images: int,
    titles: Sequence[str] = (),
    domains: Sequence[str] = (),
) -> Record:
    check_suffix(out)
    if titles and len(titles) != len(paths):
        raise SettingsError(f"Give --title once for each of the {len(paths)} sources, or never.")
    embedders = [open_embedder(path, settings) for path in paths]
    titles = titles or _panel_titles(paths, embedders)
    index = embedders[0].index
    for path, embedder in zip(paths, embedders, strict=True):
        if embedder.index.fingerprint != index.fingerprint:
            raise DatasetError(f"{paths[0]} and {path} are of different images.")
    asked = [named_domain(index, domain, "--domain") for domain in domains] or index.domains
    is_asked = np.isin(index.domain_ids, [index.domains.index(domain) for domain in asked])
    present, counts = np.unique(index.labels[is_asked], return_counts=True)
    classes = np.sort(present[np.argsort(-counts, kind="stable")[:_COLOURS]])
    if len(counts) > _COLOURS:
        log.warning(f"Only the {_COLOURS} largest of {len(counts):,} classes are drawn.")
    rows = at_most(images, np.flatnonzero(is_asked & np.isin(index.labels, classes)))
    if len(rows) < 3:
        raise DatasetError("t-SNE needs three images.")
    groups = {
        name: (members, style)
        for name, (members, style) in _marker_groups(embedders, rows).items()
        if members.any()
    }
    palette = matplotlib.colormaps["tab10"]
    colours = palette(np.searchsorted(classes, index.labels[rows]))

    with drawing(out, 3.2 * len(embedders) + 1.2, 3.3) as figure:
        for place, (embedder, title) in enumerate(zip(embedders, titles, strict=True), 1):
            tsne = TSNE(perplexity=min(_PERPLEXITY, (len(rows) - 1) / 3), random_state=0)
            points = tsne.fit_transform(embedder.embed(rows))
            axes = figure.add_subplot(1, len(embedders), place, xticks=[], yticks=[])
            axes.set_title(wrapped(title, _TITLE_WIDTH))
            axes.set_box_aspect(1)
            for members, style in groups.values():
                x, y = points[members].T
                axes.scatter(x, y, c=colours[members], s=9, alpha=0.8, **style)
        handles: list[Artist] = [Patch(color=palette(number)) for number in range(len(classes))]
        handles += [_key(style["marker"]) for _, style in groups.values()]
        names = [*(index.classes[label] for label in classes), *groups]
        figure.legend(
            handles, list(map(one_line, names)), loc="outside right center", frameon=False
        )
    panels = [embedder.name for embedder in embedders]
    return {"path": str(out), "images": len(rows), "panels": panels, "titles": titles}


def _marker_groups(
    embedders: list[Embedder], rows: Rows
) -> dict[str, tuple[NDArray[np.bool_], dict[str, Any]]]:
    """Source against held-out domains, where the runs agree on those; else each domain."""
    index = embedders[0].index
    domains = index.domain_ids[rows]
    roles = set()
    for split in filter(None, (embedder.split for embedder in embedders)):
        parts = (np.hstack(split.train), split.test)
        roles.add(tuple(tuple(np.unique(index.domain_ids[part])) for part in parts))
    trained, held_out = roles.pop() if len(roles) == 1 else ((), ())
    if held_out:
        name = f"held out: {index.domains[held_out[0]]}" if len(held_out) == 1 else "held out"
        is_held_out, is_source = np.isin(domains, held_out), np.isin(domains, trained)
        return {
            "source domains": (is_source & ~is_held_out, {"marker": "o", "linewidths": 0}),
            name: (is_held_out, {"marker": "^", "edgecolors": "black", "linewidths": 0.25}),
            "other domains": (~is_source & ~is_held_out, {"marker": "s", "linewidths": 0}),
        }
    if len(index.domains) > len(_MARKERS):
        return {"all domains": (np.ones(len(rows), bool), {"marker": "o", "linewidths": 0})}
    return {
        name: (domains == number, {"marker": _MARKERS[number], "linewidths": 0})
        for number, name in enumerate(index.domains)
    }


def _panel_titles(paths: Sequence[Path], embedders: Sequence[Embedder]) -> list[str]:
    """Each method's name, as in the reports, and under it what its namesakes do not share."""
    names = [
        method_name(embedder.record.get("recipe", {}) | {"algorithm": embedder.name})
        for embedder in embedders
    ]
    panels = list(zip(names, map(_traits, embedders), strict=True))
    titles = []
    for name, traits in panels:
        namesakes = [set(other_traits) for other, other_traits in panels if other == name]
        shared = set.intersection(*namesakes)
        distinct = [trait for trait in traits if trait not in shared]
        titles.append(f"{name}\n{', '.join(distinct)}".strip())
    return [
        title if titles.count(title) == 1 else f"{title}\n{path.name}"
        for title, path in zip(titles, paths, strict=True)
    ]


def _traits(embedder: Embedder) -> list[str]:
    record = embedder.record
    if "recipe" not in record:  # a cache, a soup or an export
        return []
    return [
        record["backbone"],
        f"{record['image_size']} px",
        f"held out: {record['test_domain']}",
        f"sources: {', '.join(record.get('train_domains', ['all others']))}",
        "cached anchors" if record["anchors"] == "cache" else "live anchors",
        *(phrase(name, value) for name, value in record["recipe"].items()),
    ]


def _key(marker: str) -> Line2D:
    return Line2D([], [], linestyle="none", marker=marker, color="grey")
