"""A soup as a run, so that it has a row. Its settings are those that its members share."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from featcache.backbones.description import full_name
from featcache.hashing import digest
from featcache.text import counted
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.run import Run, RunState

# What a run's record has and a soup's lacks.
_UNKNOWN: Record = {
    "benchmark": None,
    "images": 0,
    "steps": 0,
    "selection": "",
    "weights_hash": "",
    "anchors": "none",
    "anchor_weights_hash": None,
    "cache_identity": None,
    "departures": {},
}


def read_soup(folder: RunFolder) -> Run:
    """From its own record alone, which says too little to pool it with any other soup."""
    stored = folder.read_soup()
    try:
        backbone = stored["given"].get("backbone")
        recipe = {
            "soup": stored.get("kind", "greedy"),
            "members_hash": digest(sorted(Path(run["path"]).name for run in stored["runs"])),
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise RunError(
            f"The record of {folder.path} is damaged ({error!r}). Make the soup again."
        ) from error
    if stored.get("model_labelled"):
        recipe["model_labelled"] = True
    known = {"backbone": full_name(backbone) if backbone else "", "recipe": recipe}
    return Run.of(folder, RunState.FINISHED, _UNKNOWN | stored | known)


def is_soup(run: Run) -> bool:
    return run.algorithm in ("soup", "ensemble")


def with_members(soup: Run, runs: Sequence[Run]) -> Run:
    """Soups share a row if the runs that they were offered do, whichever of those they kept."""
    found = [_member(soup, entry, runs) for entry in soup.record["runs"]]
    members = sorted((run for run in found if run), key=Run.setup_key)
    if not members or len(members) < len(found):
        return soup
    first = members[0]
    own = {
        "algorithm": soup.algorithm,
        "soup": soup.setup["soup"],
        "members_hash": digest([member.setup_key() for member in members]),
    }
    setup = soup.setup | {"backbone": ""} | _shared([run.setup for run in members])
    return dataclasses.replace(
        soup,
        benchmark=first.benchmark,
        images=first.images,
        setup=setup | own,
        departures=_shared([member.departures for member in members]),
        members=tuple(members),
    )


def soup_name(soup: Run, method: str) -> str:
    """`method` is that of all its members, or empty."""
    kind = str(soup.setup["soup"])
    if kind == "towards-start":
        return f"WiSE-FT of {method or 'a run'}"
    runs = counted(len(soup.record["runs"]), f"{method} run".lstrip())
    return f"{kind.capitalize()} {soup.algorithm} of {runs}"


def _member(soup: Run, entry: Record, runs: Sequence[Run]) -> Run | None:
    """By its folder's name, which holds a hash of its settings: the folder may have moved."""
    name = Path(entry["path"]).name
    for run in runs:
        if run.path.name == name and (run.table_key, run.split) == (soup.table_key, soup.split):
            return run
    return None


def _shared(records: list[Record]) -> Record:
    return {
        name: value
        for name, value in records[0].items()
        if all(name in other and other[name] == value for other in records)
    }
