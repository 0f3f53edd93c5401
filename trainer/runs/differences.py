"""What differs between a run and its repetition, from their records."""

from collections.abc import Iterator
from typing import NamedTuple

from trainer.runs.folder import Record

_SHORT_HASH = 12
_TITLES = {
    "images_hash": "images",
    "images": "number of images",
    "decoding": "decoding",
    "cache_identity": "cache",
    "backbone": "backbone",
    "weights_hash": "weights",
    "anchor_weights_hash": "anchor weights",
    "anchors": "anchors",
    "method_hash": "method's files",
    "algorithm": "method",
    "protocol": "protocol",
    "selection": "selection",
    "image_size": "image size",
    "precision": "precision",
    "hardware": "hardware",
}
_IN_THE_RECIPE = {
    "init": "model of --init",
    "teacher_hash": "teacher's embeddings",
    "groups_hash": "groups and marked splits",
}


class Difference(NamedTuple):
    what: str
    then: object
    now: object


def differences(then: Record, now: Record) -> list[Difference]:
    """An older or an unfinished run lacks some keys. Nothing is said of those."""
    return [found for found in _compared(then, now) if found.then != found.now]


def _compared(then: Record, now: Record) -> Iterator[Difference]:
    for key, title in _TITLES.items():
        if key in then:
            yield Difference(title, _shown(key, then[key]), _shown(key, now[key]))
    told = set(_TITLES)
    if then["images_hash"] != now["images_hash"]:
        told.add("groups_hash")  # other images have other groups
    for key in then["recipe"] | now["recipe"]:
        if key not in told:
            values = then["recipe"].get(key), now["recipe"].get(key)
            yield Difference(_IN_THE_RECIPE.get(key, key), *values)
    for name, version in then.get("versions", {}).items():
        yield Difference(f"version of {name}", version, now["versions"].get(name))


def _shown(key: str, value: object) -> object:
    is_hash = key.endswith(("_hash", "_identity")) and isinstance(value, str)
    return str(value)[:_SHORT_HASH] if is_hash else value
