"""Words for rows: what all share goes to the caption, and what sets one apart to its label."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable

from featcache.text import counted
from trainer.reports.methods import SEARCHED, TERMS, method_name, search_point
from trainer.reports.run import Run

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
    """For the rows of one table, each given as any one of its runs."""

    def __init__(self, rows: list[Run], published_weights: Collection[str]) -> None:
        traits = {row.setup_key(): _traits(row, published_weights) for row in rows}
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
        self._tell_apart(rows, ignoring=SEARCHED)  # whole searches, for their chosen rows
        self._tell_apart(rows)

    def of(self, row: Run, without: Collection[str] = ()) -> str:
        own = self._own[row.setup_key()]
        return ", ".join(
            [method_name(row.setup), *(own[name] for name in own if name not in without)]
        )

    def _tell_apart(self, rows: list[Run], ignoring: Collection[str] = ()) -> None:
        """Spell out what the phrases miss, such as two caches of one size."""
        alike = defaultdict(list)
        for row in rows:
            alike[self.of(row, without=ignoring)].append(row)
        for group in alike.values():
            for name in sorted({name for row in group for name in row.setup} - set(ignoring)):
                values = [str(row.setup.get(name, "unset")) for row in group]
                if len(set(values)) == 1:
                    continue
                length = hash_length(values) if name.endswith(("_hash", "_identity")) else None
                for row, value in zip(group, values, strict=True):
                    self._own[row.setup_key()][name] = f"{name.replace('_', ' ')} {value[:length]}"


def phrase(name: str, value: object) -> str:
    if name == "label_ratio" and isinstance(value, float):
        return f"{100 * value:g}% of labels"
    if name in _PHRASES:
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


def _traits(run: Run, published_weights: Collection[str]) -> dict[str, str]:
    setup = run.setup
    traits = {"backbone": setup["backbone"]}
    if setup["weights_hash"] not in published_weights:
        traits["weights_hash"] = f"weights {setup['weights_hash'][:_SHORT_HASH]}"
    traits |= {"image_size": f"{setup['image_size']} px", "precision": setup["precision"]}
    switches = TERMS if setup["algorithm"] == "dccl" else ()  # these are in the method's name
    for name, value in (search_point(run) | run.departures).items():
        if name not in switches:
            traits[name] = phrase(name, value)
    if setup["anchors"] != "none":
        traits["anchors"] = "cached anchors" if setup["anchors"] == "cache" else "live anchors"
    if run.cache_size:
        views, probes = run.cache_size
        traits["cache"] = f"a cache of {counted(views, 'view')} and {counted(probes, 'probe')}"
    return traits
