"""What timm must be told to make the network that a name means."""

from pathlib import Path
from typing import Any, NamedTuple

import timm
from timm.models import load_model_config_from_hf
from timm.models._hub import load_model_config_from_path

from featcache.backbones.description import HUB, LOCAL, split_source
from featcache.errors import SettingsError
from featcache.settings import nearest


class Blueprint(NamedTuple):
    architecture: str  # timm's own name for it
    arguments: dict[str, Any]  # where it departs from that
    has_fixed_size: bool


def blueprint(name: str) -> Blueprint:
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
    return Blueprint(architecture, arguments, is_fixed)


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
    return Blueprint(name.partition(".")[0], {}, config is not None and config.fixed_input_size)
