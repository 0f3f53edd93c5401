"""What timm must be told to make the network that a name means."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import timm
from timm.models import load_model_config_from_hf
from timm.models._hub import load_model_config_from_path

from featcache.backbones.description import (
    AS_IN_TIMM,
    CORRECTED,
    HUB,
    LOCAL,
    full_name,
    split_source,
    timm_name,
)
from featcache.backbones.layers import FIRST_LAYERS
from featcache.errors import SettingsError
from featcache.settings import nearest


class Blueprint(NamedTuple):
    architecture: str  # timm's own name for it
    arguments: dict[str, Any]  # where it departs from that
    has_fixed_size: bool
    authors_arguments: dict[str, Any]  # where timm's defaults do not give the authors' embedding


def stored_name(given: str) -> str:
    """The name of the network that a new cache or run makes of `--backbone`."""
    name = full_name(given)
    if name != timm_name(name):
        return name.removesuffix(AS_IN_TIMM)
    plan = blueprint(name)
    taps_every_block = timm.models.is_model_in_modules(plan.architecture, tuple(FIRST_LAYERS))
    return name + CORRECTED if plan.authors_arguments or taps_every_block else name


def given_name(stored: str) -> str:
    """The `--backbone` that makes this very network again."""
    with suppress(SettingsError):  # a probe on a cache needs no config.json
        if stored_name(stored) != stored:
            return stored + AS_IN_TIMM
    return stored


def blueprint(name: str) -> Blueprint:
    name = timm_name(name)
    source, place = split_source(name)
    if source is None:
        return _registered(name)
    try:
        read = load_model_config_from_hf if source == HUB else load_model_config_from_path
        config, architecture, arguments = read(place)
    except KeyError as error:
        raise SettingsError(
            f"{name} is no timm model: its config.json has no {error}. Name timm's copy of it, "
            "or its architecture with --backbone and its file with --weights."
        ) from error
    except Exception as error:  # the hub's clients raise many kinds
        raise SettingsError(
            f"The config.json of {name} could not be had: {first_line(error)}\nIt says how to make "
            "the network, so a cache or a model of that name needs it too. Check the name, and "
            f"{'that the hub can be reached' if source == HUB else 'that the folder is in place'}."
        ) from error
    if not timm.is_model(architecture):
        raise SettingsError(f"{name} is a {architecture!r}, which this timm lacks. Upgrade timm.")
    if (channels := config.get("input_size", [3])[0]) != 3:
        raise SettingsError(f"{name} takes {channels}-channel images. Name a model of RGB images.")
    is_fixed = bool(config.get("fixed_input_size")) or "img_size" in arguments
    authors = _authors_arguments(architecture, config)
    unsaid = {key: value for key, value in authors.items() if key not in arguments}
    return Blueprint(architecture, arguments, is_fixed, unsaid)


def _authors_arguments(architecture: str, config: dict[str, Any]) -> dict[str, Any]:
    """Weights with classes of their own were fine-tuned in timm's network, and keep it."""
    tagged = f"{architecture}.{config.get('tag')}"
    # A config.json on the hub may be older than timm's note.
    published = (
        vars(timm.get_pretrained_cfg(tagged)) if timm.is_model_pretrained(tagged) else config
    )
    if config.get("label_names") or config.get("num_classes") != published.get("num_classes"):
        return {}
    if "dinov3" in architecture and not config.get("num_classes"):
        return {"global_pool": "token"}
    if "QuickGELU" in str(published.get("notes")) and "quickgelu" not in architecture:
        return {"act_layer": "quick_gelu"}
    return {}


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _registered(name: str) -> Blueprint:
    if "/" in name or not timm.is_model(name):
        hint = nearest(name, timm.list_models())
        if Path(name).expanduser().is_dir():
            hint = f" For that folder, give {LOCAL}:{name}"
        elif "/" in name:
            hint = f" For a repository of the Hugging Face Hub, give {HUB}:{name}"
        raise SettingsError(f"timm has no model {name!r}.{hint}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise SettingsError(f"--backbone {name}: {error}") from error
    architecture = name.partition(".")[0]
    if config is None:
        return Blueprint(architecture, {}, False, {})
    authors = _authors_arguments(architecture, vars(config))
    return Blueprint(architecture, {}, config.fixed_input_size, authors)
