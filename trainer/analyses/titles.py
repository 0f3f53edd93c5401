"""Titles that tell the panels of a picture apart."""

from collections.abc import Sequence
from pathlib import Path

from trainer.analyses.sources import Source
from trainer.reports.labels import phrase
from trainer.reports.methods import method_name


def panel_titles(paths: Sequence[Path], sources: Sequence[Source]) -> list[str]:
    """Each method's name, as in the reports, and under it what its namesakes do not share."""
    names = [
        method_name(source.record.get("recipe", {}) | {"algorithm": source.name})
        for source in sources
    ]
    traits = [_traits(source) for source in sources]
    titles = []
    for name, own in zip(names, traits, strict=True):
        namesakes = [its for other, its in zip(names, traits, strict=True) if other == name]
        apart = [trait for trait in own if not all(trait in its for its in namesakes)]
        titles.append(f"{name}\n{', '.join(apart)}".strip())
    return [
        title if titles.count(title) == 1 else f"{title}\n{path.name}"
        for title, path in zip(titles, paths, strict=True)
    ]


def _traits(source: Source) -> list[str]:
    record = source.record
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
