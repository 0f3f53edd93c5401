"""From a layout's rows to a listing: one spelling for each name, numbers for names, one order."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path

import numpy as np

from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.editions import recognise, usual_domain_name
from featcache.datasets.folders import left_out_warnings
from featcache.datasets.index import PARTS, Listing
from featcache.datasets.layouts.found import FoundImages
from featcache.datasets.layouts.table_columns import hashed, marked
from featcache.errors import DatasetError
from featcache.text import some


class Use(Enum):
    """What the images are for, which decides how few domains and classes will do."""

    HOLD_OUT = auto()
    TRAIN = auto()
    DEPLOY = auto()  # training with no domain held out
    SCORE = auto()


def tabulate(source: Path, found: FoundImages, use: Use) -> tuple[Listing, list[str]]:
    """The listing, under its source's own name, and what a user should be warned of."""
    warnings = [*left_out_warnings(found.left_out), *found.warnings]
    cells = {(row.domain, row.label) for row in found.rows}
    domain_names = _one_spelling("domain", {(domain, domain) for domain, _ in cells}, warnings)
    class_names = _one_spelling("class", cells, warnings)
    if use is Use.HOLD_OUT or not found.rows:
        _require_two(source, "domains", set(domain_names.values()))
    if use is not Use.SCORE:
        _require_two(source, "classes", set(class_names.values()))

    if found.benchmark:
        benchmark = CATALOGUE.get(found.benchmark)
    elif benchmark := recognise(set(domain_names.values()), set(class_names.values())):
        # A domain's number seeds its split, so every copy must name and order them alike.
        domain_names = {name: usual_domain_name(benchmark, name) or name for name in domain_names}

    domains = sorted(set(domain_names.values()))
    classes = sorted(set(class_names.values()))
    if found.numbered_classes:
        classes.sort(key=int)
    domain_ids, labels = _numbers(domain_names, domains), _numbers(class_names, classes)
    rows = sorted(found.rows, key=lambda row: (domain_ids[row.domain], labels[row.label], row.path))
    paths = [row.path for row in rows]
    listing = Listing(
        name=source.name if source.is_dir() else source.stem,
        benchmark=benchmark.name if benchmark else None,
        source=source,
        root=found.root,
        decoding="plain" if benchmark else "viewer",
        domains=tuple(domains),
        classes=tuple(classes),
        paths=paths,
        domain_ids=np.array([domain_ids[row.domain] for row in rows], np.int32),
        labels=np.array([labels[row.label] for row in rows], np.int32),
        parts=np.array([PARTS.index(row.part) for row in rows], np.int8) if rows[0].part else None,
        left_out=found.left_out,
        unresolved=found.unresolved,
        columns=None if found.columns is None else hashed(found.columns, paths),
        marks=marked(found.columns or {}, paths),
    )
    return listing, warnings


def _one_spelling(kind: str, uses: set[tuple[str, str]], warnings: list[str]) -> dict[str, str]:
    """Map each name in the (domain, name) pairs to the spelling that most domains give it.

    `Dog` here and `dog` there are one class. `A` beside `a` in one domain are two, as of letters.
    """
    groups: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for domain, name in sorted(uses):
        groups[unicodedata.normalize("NFKC", _tidy(name)).casefold()][_tidy(name)].add(domain)
    chosen: dict[str, str] = {}
    for group in groups.values():
        spellings = " and ".join(map(repr, group))
        if sum(map(len, group.values())) > len(set().union(*group.values())):
            warnings.append(
                f"{spellings} occur in the same domain, so each is a {kind} of its own. "
                "If they are one, spell them alike."
            )
            chosen |= {spelling: spelling for spelling in group}
            continue
        _, commonest = max((len(domains), spelling) for spelling, domains in group.items())
        if len(group) > 1:
            warnings.append(f"{spellings} are taken as one {kind}, {commonest!r}.")
        chosen |= dict.fromkeys(group, commonest)
    return {name: chosen[_tidy(name)] for _, name in uses}


def _tidy(name: str) -> str:
    """macOS writes an accent as a character of its own; other systems compose it."""
    return unicodedata.normalize("NFC", name).strip() or name


def _numbers(spellings: dict[str, str], ordered: list[str]) -> dict[str, int]:
    numbers = {name: number for number, name in enumerate(ordered)}
    return {spelling: numbers[name] for spelling, name in spellings.items()}


def _require_two(source: Path, kind: str, names: Collection[str]) -> None:
    if len(names) < 2:
        held = f"only one ({some(names)})" if names else "none"
        raise DatasetError(
            f"Expected two or more {kind} in {source}, as <domain>/<class>/<image> or as rows of "
            f"path,domain,label, but found {held}."
        )
