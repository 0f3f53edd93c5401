"""What a run takes over from the model of --init: its network, its settings and its classes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from featcache.backbones.description import may_mean
from featcache.backbones.sources import given_name
from featcache.datasets.catalogue import DIGITS, bare, benchmark_named
from featcache.datasets.index import Index, Listing, says_unlabelled
from featcache.errors import SettingsError, one_line
from featcache.settings import flag
from trainer.config.memo import Memo
from trainer.config.objective import resolve_objective, unused_settings
from trainer.config.settings import TrainSettings
from trainer.data.labels import unlabelled_classes, unlabelled_name
from trainer.data.splits import DOMAINBED
from trainer.models.images import class_number
from trainer.models.loader import load_start
from trainer.models.model import Model
from trainer.models.settings import UseSettings

_PARTS = ("tune_last", "lora")


def load_init(settings: TrainSettings, memo: Memo) -> Model | None:
    if (path := settings.init) is None:
        return None
    use = UseSettings(device="cpu", weights=settings.weights)
    return memo.once(("start", path, settings.weights), lambda: load_start(path, use))


def like_the_start(settings: TrainSettings, start: Model, memo: Memo) -> TrainSettings:
    backbone = start.only_network("--init").backbone
    if settings.backbone and not may_mean(settings.backbone, backbone.name):
        raise SettingsError(f"--init {settings.init} is a {backbone.name}. Drop --backbone.")
    if kept := kept_settings(settings.as_mapping(), start):
        flags = (
            flag(f"no_{name}") if value is False else f"{flag(name)} {value}"
            for name, value in kept.items()
        )
        memo.say(f"As the model of --init had it: {' '.join(flags)}")
    settings = dataclasses.replace(settings, backbone=given_name(backbone.name), **kept)
    if settings.takes_cache:
        return settings
    pretrained = start.network.pretrained
    if settings.weights and not (pretrained or resolve_objective(settings).needs.anchors):
        raise SettingsError("--weights has no effect: --init gives the weights. Leave it out.")
    # The anchors stay those of the pre-trained weights.
    return dataclasses.replace(
        settings,
        weights=settings.weights or first_weights(start),
        image_size=settings.image_size or backbone.image_size,
    )


def first_weights(start: Model) -> Path | None:
    """The file that its own training began from. None stands for the published weights."""
    pretrained = start.network.pretrained
    file = pretrained.file if pretrained else start.record.get("weights_file")
    return Path(file) if file else None


def kept_settings(values: Mapping[str, Any], start: Model) -> dict[str, Any]:
    """The start's flips, jitter and trained part, where these settings leave them open."""
    kept = {}
    if _means_own_data(values, start):
        kept = {name: value for name, value in start.kept.items() if name not in values}
    if not values.keys() & {*_PARTS, "train_only"}:
        recipe = start.record.get("recipe", {})
        kept |= {name: recipe[name] for name in _PARTS if recipe.get(name)}
    unused = unused_settings({**values, **kept})
    return {name: value for name, value in kept.items() if name not in unused}


def _means_own_data(values: Mapping[str, Any], start: Model) -> bool:
    """By the dataset's name, since the cache that lists it is chosen by the kept settings."""
    if values.get("split") or values.get("group_by"):
        return values.get("split") != DOMAINBED
    name = Path(values.get("dataset") or start.record.get("dataset", "")).name
    return not (benchmark_named(name) or bare(name) == bare(DIGITS))


def with_unlabelled(
    settings: TrainSettings, listing: Listing, start: Model | None, memo: Memo
) -> TrainSettings:
    """On a user's own data, --unlabelled need not be given."""
    if settings.unlabelled is not None or (name := _unlabelled_class(listing, start)) is None:
        return settings
    memo.say(f"The images of {one_line(name)} have no label, so only --teacher trains on them.")
    return dataclasses.replace(settings, unlabelled=name)


def _unlabelled_class(listing: Listing, start: Model | None) -> str | None:
    by_name = unlabelled_name(listing.classes)
    if not (start and start.unlabelled):
        return by_name
    number = class_number(start.unlabelled, list(listing.classes))
    if number < 0:
        return by_name
    of_start = listing.classes[number]
    if by_name and by_name not in unlabelled_classes(listing.classes, of_start):
        raise SettingsError(
            f"The model of --init took {of_start} for no label, and {listing.name} has {by_name} "
            "too. Put those images under one name, or choose with --unlabelled."
        )
    return of_start


def with_classes_of(start: Model, index: Index) -> Index:
    """The start's classes that these images lack come last, so that no label's number changes."""
    matched = {class_number(name, start.classes) for name in index.classes}
    lacking = [name for number, name in enumerate(start.classes) if number not in matched]
    # An older model may have learnt such a folder as a class.
    lacking = [name for name in lacking if not says_unlabelled(name)]
    if not lacking or matched == {-1}:  # with no class in common, it is another task
        return index
    return dataclasses.replace(index, classes=(*index.classes, *lacking))
