"""Words for rows: what all share goes to the caption, and what sets one apart to its label."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from featcache.text import counted
from trainer.reports.methods import TERMS, method_name
from trainer.runs.run import Run
from trainer.runs.search import PAPER_GRID, Pool, grouped

_PHRASES = {
    "steps": "{:,} steps",
    "batch_size": "batches of {} a domain",
    "eval_every": "validation every {:,}",
    "augment": "{} jitter",
    "positives": "{} positives",
    "gt_view": "GT on the {} view",
    "anchor_backbone": "anchors of {}",
    "probe_init": "linear-probe start",
    "track_test": "oracle curve logged",
    "pcl_alignment": "positive alignment",
    "paper_lambda": "lambda {:g}",
    "paper_beta": "beta {:g}",
}
_SHORT_HASH = 6


class Labels:
    """For the rows of one table. A sweep's own `names`, by run folder, take the labels' place."""

    def __init__(
        self,
        pools: list[Pool],
        searches: list[list[Pool]],
        published_weights: Collection[str],
        names: Mapping[Path, str] | None,
    ) -> None:
        rows = [pool[0] for pool in pools]
        # What a search varies is spelt out even at its default.
        spelt = {row.path: list(PAPER_GRID) for row in rows}
        for search in searches:
            varied = dict.fromkeys(name for pool in search for name in pool[0].departures)
            for pool in search:
                spelt[pool[0].path] += varied
        traits = {row.setup_key(): _traits(row, spelt[row.path], published_weights) for row in rows}
        first, *others = traits.values()
        shared = {
            name: phrase
            for name, phrase in first.items()
            if all(other.get(name) == phrase for other in others)
        }
        # A method that takes no anchors is no exception to where they came from.
        for name in ("anchors", "cache"):
            phrases = {its[name] for its in traits.values() if name in its}
            if len(phrases) == 1:
                shared[name] = phrases.pop()
        self.shared = list(shared.values())
        self._own = {
            key: {name: phrase for name, phrase in its.items() if name not in shared}
            for key, its in traits.items()
        }
        self._names = {
            pool[0].setup_key(): " / ".join(dict.fromkeys(names[run.path] for run in pool))
            for pool in pools
            if names
        }
        self._tell_apart(rows, ignoring=PAPER_GRID)  # whole grids, for their chosen rows
        self._tell_apart(rows)

    def of(self, row: Run) -> str:
        return self._names.get(row.setup_key()) or ", ".join(self._words(row))

    def of_search(self, search: list[Pool]) -> str:
        first, *others = (self._words(pool[0]) for pool in search)
        common = [word for word in first if all(word in other for other in others)]
        return ", ".join([*common, "chosen on validation"]) if common else "Chosen on validation"

    def choices(self, search: list[Pool]) -> dict[str, str]:
        """What to call each candidate where it wins, by its setup."""
        rows = [pool[0] for pool in search]
        is_paper_grid = len({row.setup_key(*PAPER_GRID) for row in rows}) == 1 and not self._names
        return {
            row.setup_key(): ", ".join(phrase(name, row.setup.get(name)) for name in PAPER_GRID)
            if is_paper_grid
            else self.of(row)
            for row in rows
        }

    def _words(self, row: Run, without: Collection[str] = ()) -> tuple[str, ...]:
        own = self._own[row.setup_key()]
        return method_name(row.setup), *(own[name] for name in own if name not in without)

    def _tell_apart(self, rows: list[Run], ignoring: Collection[str] = ()) -> None:
        """Spell out what the phrases miss, such as two caches of one size."""
        for group in grouped(rows, lambda row: self._words(row, without=ignoring)):
            for name in sorted({name for row in group for name in row.setup} - set(ignoring)):
                values = [str(row.setup.get(name, "unset")) for row in group]
                if len(set(values)) == 1:
                    continue
                length = hash_length(values) if name.endswith(("_hash", "_identity")) else None
                for row, value in zip(group, values, strict=True):
                    self._own[row.setup_key()][name] = f"{name.replace('_', ' ')} {value[:length]}"


def phrase(name: str, value: object) -> str:
    if value is None or isinstance(value, bool):
        switch = name if "{" in _PHRASES.get(name, "") else _PHRASES.get(name, name)
        return switch if value else f"no {switch}"
    if name == "label_ratio" and isinstance(value, float):
        return f"{100 * value:g}% of labels"
    with suppress(KeyError, ValueError):  # a method's own option may be of any name and type
        return _PHRASES[name].format(value)
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"


def hash_length(hashes: Iterable[str]) -> int:
    """How much of these hashes tells them apart."""
    distinct = set(hashes)
    return next(
        length
        for length in itertools.count(_SHORT_HASH)
        if len({its[:length] for its in distinct}) == len(distinct)
    )


def _traits(run: Run, spelt: list[str], published_weights: Collection[str]) -> dict[str, str]:
    setup = run.setup
    traits = {"backbone": setup["backbone"]}
    if setup["weights_hash"] not in published_weights:
        traits["weights_hash"] = f"weights {setup['weights_hash'][:_SHORT_HASH]}"
    traits |= {"image_size": f"{setup['image_size']} px", "precision": setup["precision"]}
    switches = TERMS if setup["algorithm"] == "dccl" else ()  # these are in the method's name
    named = {name: setup[name] for name in spelt if name in setup} | run.departures
    for name, value in named.items():
        if name not in switches:
            traits[name] = phrase(name, value)
    if setup["anchors"] != "none":
        traits["anchors"] = "cached anchors" if setup["anchors"] == "cache" else "live anchors"
    if run.cache_size:
        views, probes = run.cache_size
        traits["cache"] = f"a cache of {counted(views, 'view')} and {counted(probes, 'probe')}"
    return traits
