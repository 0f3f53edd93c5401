"""Words for rows: what all share goes to the caption, and what sets one apart to its label."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from featcache.text import counted
from trainer.config.settings import TEACHER_WEIGHT
from trainer.method_table import METHODS, PROBE
from trainer.reports.methods import ALWAYS_SPELT, OUR_DEFINITIONS, TERMS, backbone_name, method_name
from trainer.reports.soups import is_soup, soup_name
from trainer.runs.run import Run
from trainer.runs.search import PAPER_GRID, Pool, grouped

SEARCH = "how chosen"  # the trait that says how a row was chosen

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
    "weight_decay": "weight decay {:g}",
    "clip_gradients": "gradients clipped to {:g}",
    "schedule": "{} schedule",
    "warmup": "warm-up of {:,} steps",
    "train_only": "only {} tuned",
    "domains_per_step": "{} domains a step",
    "epochs": "{:g} epochs",
    "teacher": "taught by {}",
    "w_teacher": "teacher's weight {:g}",
    "unlabelled": "class {} unlabelled",
    "model_labelled": "with unlabelled, model-labelled images",
    "tune_last": "last {} blocks tuned",
    "stored_views": "from stored tokens",
    "drop_patches": "{:.0%} of patches dropped",
    "lora": "LoRA of rank {}",
    "group_by": "grouped by {}",
    "init": "started from the model {:.6}",
}
_OF_VALUES: dict[tuple[str, object], str] = {
    ("selection", "swad"): "with SWAD",
    ("selection", "best-validation"): "best checkpoint",
    ("selection", "best-average"): "best running average",
    ("selection", "last"): "last checkpoint",
    ("optimizer", "adamw"): "AdamW",
    ("optimizer", "sgd"): "SGD",
    ("augment", "none"): "no jitter",
    ("tune_last", 1): "last block tuned",
    ("stored_views", 0): "from the plain images' stored tokens",
    ("probes", 0): "GT from a cache without probes",
}
_OF_ANCHORS = ("anchors", "cache")
_OURS = "whose definition"
_ADAPTS = "how tested"
_MARKS = (_OURS, "teacher", "model_labelled", _ADAPTS)  # always in the row's own label
_BESIDE_A_NAME = ("backbone", *_MARKS, SEARCH)
_OF_THE_NETWORK = ("weights_hash", "image_size", "precision")
_METHOD, _VERSION = "which method", "which code"
_SPLIT = "groups_hash"
_ONLY_FOR, _EXCEPT_FOR = "Only for", "Except for"
_SHORT_HASH = 6


@dataclass(frozen=True)
class Description:
    """All that there is to say of a row, before any is moved to a caption."""

    method: str
    traits: dict[str, str]  # phrases, by setting
    example: Run
    name: str | None = None  # a sweep's own, which takes the label's place
    implied: frozenset[str] = frozenset()  # the traits that go without saying beside that name

    def label(self, without: Collection[str] = ()) -> str:
        own = {name: words for name, words in self.traits.items() if name not in without}
        if self.name is None:
            words = [self.method, *own.values()]
        else:
            said = self.name.replace(f"={self.example.setup['backbone']}", own.get("backbone", ""))
            words = [self.name]
            for trait, phrased in own.items():
                is_said = phrased in said if trait in _BESIDE_A_NAME else trait in self.implied
                words += [] if is_said else [phrased]
        label = ", ".join(filter(None, words))
        return label if self.method or self.name else label[:1].upper() + label[1:]

    def could_have(self, trait: str) -> bool:
        """Anchors say nothing of a method that takes none, nor steps of a probe."""
        setup = self.example.setup
        has_no_steps = setup["algorithm"] == PROBE or is_soup(self.example)
        is_idle = trait in _OF_ANCHORS or (has_no_steps and not setup.get(trait))
        return trait in self.traits or not is_idle


class Labels:
    """For the rows of one table."""

    def __init__(self, rows: Sequence[Description]) -> None:
        rows = _unambiguous(_with_splits_told(rows))
        phrases = {name: words for row in rows for name, words in row.traits.items()}
        self._shared = {
            name: words
            for name, words in phrases.items()
            if name not in (*_MARKS, SEARCH, _METHOD, _VERSION)
            and all(row.traits.get(name) == words for row in rows if row.could_have(name))
        }
        uses: Counter[str] = Counter()
        self.labels = []
        for label in map(self.of, rows):
            uses[label] += 1
            self.labels.append(f"{label} ({uses[label]})" if uses[label] > 1 else label)
        holders = {name: tuple(name in row.traits for row in rows) for name in self._shared}
        self.shared = [words for name, words in self._shared.items() if all(holders[name])]
        for has in dict.fromkeys(has for has in holders.values() if not all(has)):
            words = ", ".join(self._shared[name] for name in holders if holders[name] == has)
            self.shared.append(f"{self._only(has)}: {words}")

    def of(self, row: Description) -> str:
        return row.label(without=self._shared)

    def _only(self, has: Sequence[bool]) -> str:
        is_few = 2 * sum(has) <= len(has)
        named = (
            label for label, has_trait in zip(self.labels, has, strict=True) if has_trait == is_few
        )
        return f"{_ONLY_FOR if is_few else _EXCEPT_FOR} {'; '.join(named)}"


def in_sentences(shared: list[str]) -> str:
    """What holds for every row, and then each thing that holds for some."""
    partial = [words for words in shared if words.startswith((_ONLY_FOR, _EXCEPT_FOR))]
    whole = ", ".join(words for words in shared if words not in partial)
    return ". ".join(filter(None, [whole, *partial]))


def describe(
    pools: list[Pool], searches: list[list[Pool]], published_weights: Collection[str]
) -> dict[str, Description]:
    """By setup."""
    # Only a finished run knows whether its method adapts.
    rows = [max(pool, key=_adapts) for pool in pools]
    # What a search varies is spelt out even at its default.
    spelt = {row.path: list(PAPER_GRID) for row in rows}
    for search in searches:
        varied = dict.fromkeys(name for pool in search for name in pool[0].departures)
        for pool in search:
            spelt[max(pool, key=_adapts).path] += varied
    described = [description_of(row, published_weights, spelt[row.path]) for row in rows]
    _tell_apart(described, ignoring=PAPER_GRID)  # whole grids, for their chosen rows
    _tell_apart(described)
    return {row.example.setup_key(): row for row in described}


def description_of(
    run: Run, published_weights: Collection[str], spelt: Collection[str] = ()
) -> Description:
    if run.members:
        members = [description_of(member, published_weights) for member in run.members]
        about = in_common(members, noun="members")
        return Description(soup_name(run, about.method), about.traits, run)
    setup = run.setup
    traits = {_OURS: "our definition"} if setup["algorithm"] in OUR_DEFINITIONS else {}
    if _adapts(run):
        traits[_ADAPTS] = "adapts on test images"
    traits["backbone"] = backbone_name(setup["backbone"])
    if setup["weights_hash"] not in published_weights:
        traits["weights_hash"] = f"weights {setup['weights_hash'][:_SHORT_HASH]}"
    traits |= {"image_size": f"{setup['image_size']} px", "precision": setup["precision"]}
    switches = TERMS if setup["algorithm"] == "dccl" else ()  # these are in the method's name
    spelt = (*spelt, *ALWAYS_SPELT.get(setup["algorithm"], ()), *_MARKS[1:])
    named = {name: setup[name] for name in spelt if name in setup}
    for name, value in (named | run.departures).items():
        if name not in (*switches, "teacher_hash") and (name, value) != (
            "w_teacher",
            TEACHER_WEIGHT,
        ):
            traits[name] = phrase(name, value)
    if setup["anchors"] != "none":
        traits["anchors"] = "cached anchors" if setup["anchors"] == "cache" else "live anchors"
    if run.cache_size and run.cache_size[0] and setup["algorithm"] != PROBE:
        views, probes = run.cache_size
        traits["cache"] = f"a cache of {counted(views, 'view')} and {counted(probes, 'probe')}"
    if is_soup(run):  # whose own record names no weights, and perhaps no backbone
        known = {name: words for name, words in traits.items() if setup.get(name) != ""}
        return Description(soup_name(run, ""), known | {"members": "members not found"}, run)
    return Description(method_name(setup, run.title), traits, run)


def _adapts(run: Run) -> bool:
    return bool(run.record.get("adapts"))


def named(about: Description, runs: Iterable[Run]) -> Description:
    """Under the name that a sweep gave these runs. That stands for its variant's settings, and
    hides no other: rows may come from several sweeps."""
    names = dict.fromkeys(run.row_name for run in runs if run.row_name)
    if not names:
        return about
    said = {setting for name in names for setting in name.stands_for}
    said |= {"weights_hash"} if "weights" in said else set()
    said |= {"gt"} if "anchor_backbone" in said else set()
    departures = about.example.departures
    # Without a name, these are in the method's own.
    switches = {term: phrase(term, departures[term]) for term in TERMS if term in departures}
    traits = about.traits | {term: switches[term] for term in switches if term not in said}
    return dataclasses.replace(
        about,
        name=" / ".join(dict.fromkeys(name.text for name in names)),
        traits=traits,
        implied=frozenset(traits.keys() - ({*departures, *_OF_THE_NETWORK} - said)),
    )


def in_common(
    candidates: Sequence[Description], how: str | None = None, noun: str = "candidates"
) -> Description:
    """What is true of them all, for the row of a search or a soup."""
    first = candidates[0]
    traits = {
        name: words
        for name, words in first.traits.items()
        if all(other.traits.get(name) == words for other in candidates)
    }
    method = first.method if all(other.method == first.method for other in candidates) else ""
    # Whichever wins, a mark on one candidate may be true of the row.
    for name in _MARKS:
        if marks := [row.traits[name] for row in candidates if name in row.traits]:
            traits.setdefault(name, f"some {noun} {' or '.join(dict.fromkeys(marks))}")
    # "Mine, gamma=0.1" and "Mine, gamma=1" are both "Mine".
    parts, *others = ((row.name or "").split(", ") for row in candidates)
    shared = ", ".join(part for part in parts if all(part in other for other in others))
    is_named = parts[0] and all(other[0] == parts[0] for other in others)
    return dataclasses.replace(
        first,
        method=method,
        traits=traits | ({SEARCH: how} if how else {}),
        name=shared if is_named else None,
    )


def _with_splits_told(rows: Sequence[Description]) -> list[Description]:
    """A user may edit a table's groups or marks between two rows, which then score other images."""

    def images_and_column(row: Description) -> tuple[str, str | None]:
        return row.example.setup["images_hash"], row.example.setup.get("group_by")

    hashes: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for row in rows:
        if own := row.example.setup.get(_SPLIT):
            hashes[images_and_column(row)].add(own)
    told = []
    for row in rows:
        every, own = hashes[images_and_column(row)], row.example.setup.get(_SPLIT)
        if own and len(every) > 1:
            traits = row.traits | {_SPLIT: f"split {own[: hash_length(every)]}"}
            told.append(dataclasses.replace(row, traits=traits, implied=row.implied - {_SPLIT}))
        else:
            told.append(row)
    return told


def _unambiguous(rows: Sequence[Description]) -> list[Description]:
    """A title outlives an edit to its method, and a name an edit to its variant."""
    versions = {(row.method, row.example.algorithm) for row in rows}
    titles = Counter(method for method, _ in versions)
    rows = [
        dataclasses.replace(row, traits={_VERSION: row.example.algorithm} | row.traits)
        if row.method and titles[row.method] > 1 and row.example.algorithm not in METHODS
        else row
        for row in rows
    ]
    labels = [row.label() for row in rows]
    told_apart = []
    for row, label in zip(rows, labels, strict=True):
        alike = [other for other, same in zip(rows, labels, strict=True) if same == label]
        implied = {
            trait
            for trait in row.implied
            if all(other.traits.get(trait) == row.traits.get(trait) for other in alike)
        }
        says_method = row.name and any(other.method != row.method for other in alike)
        traits = ({_METHOD: row.method} if says_method else {}) | row.traits
        told_apart.append(dataclasses.replace(row, traits=traits, implied=frozenset(implied)))
    return told_apart


def _tell_apart(rows: list[Description], ignoring: Collection[str] = ()) -> None:
    """Spell out what the phrases miss, such as two caches of one size."""
    for group in grouped(rows, lambda row: (row.example.algorithm, row.label(without=ignoring))):
        setups = [row.example.setup for row in group]
        for name in sorted({name for setup in setups for name in setup} - set(ignoring)):
            values = [str(setup.get(name, "unset")) for setup in setups]
            if len(set(values)) == 1:
                continue
            length = hash_length(values) if name.endswith(("_hash", "_identity")) else None
            for row, value in zip(group, values, strict=True):
                row.traits[name] = f"{name.replace('_', ' ')} {value[:length]}"


def phrase(name: str, value: object) -> str:
    if isinstance(value, int | str) and (name, value) in _OF_VALUES:
        return _OF_VALUES[name, value]
    if value is None or isinstance(value, bool):
        switch = name if "{" in _PHRASES.get(name, "") else _PHRASES.get(name, name)
        return switch if value else f"no {switch}"
    if name == "label_ratio" and isinstance(value, float):
        return f"{100 * value:g}% of labels"
    if name in ("anchor_backbone", "teacher") and isinstance(value, str):
        value = backbone_name(value)
    with suppress(KeyError, ValueError):  # a method's own option may be of any name and type
        return _PHRASES[name].format(value)
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"


def hash_length(hashes: Iterable[str]) -> int:
    """How much of these hashes tells them apart."""
    distinct = set(hashes)
    return next(
        length
        for length in itertools.count(_SHORT_HASH)
        if len({text[:length] for text in distinct}) == len(distinct)
    )
