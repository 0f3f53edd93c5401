"""Settings, each defined once: type, default, range and help. Flags and files derive from it."""

import dataclasses
import difflib
import functools
import math
import os
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from featcache.errors import BadValueError, SettingsError, one_line

AUGMENTS = ("standard", "aggressive", "none")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
DEFAULT_BACKBONE = "resnet50"
DEFAULT_IMAGE_SIZE = 224
MAX_VIEWS = 256
_LARGEST_WHOLE_NUMBER = 2**63 - 1


@dataclass(frozen=True)
class SettingRule:
    help: str
    panel: str | None = None  # of the help, for this setting and those after it
    minimum: float | None = None
    above: float | None = None
    maximum: float | None = None
    choices: tuple[str, ...] = ()
    variable: str | None = None  # the environment variable that overrides the default
    shown_default: str | None = None
    repeats: bool = False  # several values, from a repeated flag or a list, become a tuple


def setting(default: Any, help: str = "", **limits: Any) -> Any:
    """A dataclass field with help, and limits: `minimum`, `above`, `maximum` or `choices`."""
    rule = SettingRule(help, **limits)

    def current_default() -> Any:
        return (rule.variable and os.environ.get(rule.variable)) or default

    return dataclasses.field(
        default_factory=current_default, metadata={"rule": rule, "default": default}
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def nearest(word: str, known: Iterable[str]) -> str:
    """A hint to follow a complaint about `word`, or nothing."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {one_line(matches[0])}?" if matches else ""


def value_type(field: dataclasses.Field[Any]) -> type:
    """A setting's type, less the None that stands for 'not given'."""
    return typing.cast(type, (typing.get_args(field.type) or (field.type,))[0])


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks every field against its rule when made."""

    def __post_init__(self) -> None:
        for name, field in self.flags().items():
            value = getattr(self, name)
            if value is not None or field.metadata["default"] is not None:
                object.__setattr__(self, name, self.checked(name, value))

    @classmethod
    def checked(cls, name: str, value: Any) -> Any:
        """The value as that setting holds it."""
        field = cls.__dataclass_fields__[name]
        return checked(value, value_type(field), field.metadata["rule"], flag(name))

    @classmethod
    def flags(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for field in dataclasses.fields(cls) if "rule" in field.metadata}

    @classmethod
    def shown_default(cls, name: str) -> str | None:
        rule, default = (cls.flags()[name].metadata[key] for key in ("rule", "default"))
        if default is None or default is False or rule.shown_default:
            return typing.cast(str | None, rule.shown_default)
        return f"${rule.variable}, else {default}" if rule.variable else str(default)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        if unknown := [name for name in values if name not in cls.flags()]:
            raise SettingsError(no_such_setting(unknown[0], cls.flags()))
        return cls(**values)

    def as_mapping(self) -> dict[str, Any]:
        """The settings that have a value, fit for JSON and for `from_mapping`."""
        return {
            name: str(value) if isinstance(value, Path) else value
            for name in self.flags()
            if (value := getattr(self, name)) is not None
        }


def several(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The values of a setting that `repeats`."""
    return (value,) if isinstance(value, str) else value or ()


def no_such_setting(name: str, known: Iterable[str]) -> str:
    return f"There is no setting {name!r}.{nearest(name, known)}"


# What a value must be, by the kind of pydantic's error.
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "is_instance_of": "a path",
    "finite_number": "finite",
    "greater_than": "above {gt:.15g}",
    "greater_than_equal": "at least {ge:.15g}",
    "less_than_equal": "at most {le:.15g}",
}


def checked(value: Any, kind: type, rule: SettingRule, name: str) -> Any:
    from pydantic import ValidationError  # here, so that help stays quick

    if rule.repeats and isinstance(value, list | tuple) and value:
        single = dataclasses.replace(rule, repeats=False)
        values = tuple(dict.fromkeys(checked(item, kind, single, name) for item in value))
        return values if len(values) > 1 else values[0]
    if kind is Path and isinstance(value, str | Path):
        return Path(value).expanduser()
    if kind is str and isinstance(value, str | Path):
        return _chosen(str(value), rule.choices, name)
    validator = _validator(kind, rule.minimum, rule.above, rule.maximum)
    try:
        return validator.validate_python(value, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        expected = _EXPECTED[problem["type"]].format(**problem.get("ctx", {}))
        raise BadValueError(f"{name} must be {expected}, not {value!r}.") from error


@functools.cache
def _validator(
    kind: type, minimum: float | None, above: float | None, maximum: float | None
) -> Any:
    from pydantic import Field, TypeAdapter

    limits: dict[str, Any] = {}
    if kind is float:
        limits = {"ge": minimum, "gt": above, "le": maximum, "allow_inf_nan": False}
    elif kind is int:  # pydantic takes only whole limits, and a method's option may give others
        limits = {"le": _LARGEST_WHOLE_NUMBER}
        if minimum is not None and math.isfinite(minimum):
            limits["ge"] = math.ceil(minimum)
        if above is not None and math.isfinite(above):
            limits["gt"] = math.floor(above)
        if maximum is not None and math.isfinite(maximum):
            limits["le"] = math.floor(maximum)
    annotated: Any = Annotated[kind, Field(**limits)]
    return TypeAdapter(annotated)


def _chosen(text: str, choices: tuple[str, ...], name: str) -> str:
    if not choices or text in choices:
        return text
    if text.lower() not in choices:
        raise BadValueError(
            f"{name} must be one of {', '.join(choices)}, not {text!r}.{nearest(text, choices)}"
        )
    return text.lower()


@dataclass(frozen=True, kw_only=True)
class SharedSettings(Settings):
    """What both stages take. None means 'not given': a cache or a default then decides."""

    dataset: str | None = setting(
        None, "A known name, a folder of <domain>/<class>/<image>, or a CSV file.", panel="Data"
    )
    data_dir: Path = setting("data", "Where named datasets lie.", variable="DCCL_DATA")
    skip_unreadable: bool = setting(False, "Leave out files that are no image.")
    cache_dir: Path = setting("caches", "Where caches lie.", variable="DCCL_CACHE")
    backbone: str | None = setting(
        None, "A timm model name.", panel="Network", shown_default=DEFAULT_BACKBONE
    )
    weights: Path | None = setting(None, "A file of pre-trained weights, in place of a download.")
    image_size: int | None = setting(
        None,
        "The side of the network's input, in pixels.",
        minimum=16,
        maximum=1024,
        shown_default=str(DEFAULT_IMAGE_SIZE),
    )
    tune_last: int | None = setting(
        None,
        "Fine-tune only so many last blocks or stages, whose input a cache stores.",
        minimum=1,
        maximum=1000,
    )
    augment: str | None = setting(
        None, "The colour jitter; DCCL's own is aggressive.", choices=AUGMENTS
    )
    flip: bool | None = setting(None, "Mirror half of the views.", shown_default="true")
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", panel="Machine")
    precision: str = setting("auto", "The number format inside the network.", choices=PRECISIONS)


@dataclass(frozen=True, kw_only=True)
class BuildSettings(SharedSettings):
    """The flags of `dccl cache build`, with _ for -."""

    views: int | None = setting(
        None,
        "Augmented views stored for each image (K). With 0, only the plain image.",
        panel="Cache",
        minimum=0,
        maximum=MAX_VIEWS,
        shown_default="4; DomainNet 2",
    )
    probes: int | None = setting(
        None,
        "Random probes in each sketch (M).",
        minimum=0,
        maximum=32,
        shown_default="3; DomainNet 1",
    )
    view_seed: int = setting(0, "The seed of the stored views.", minimum=0)
    format: str = setting("zarr", "The store.", choices=("zarr", "hdf5"))
    pixels: bool | None = setting(None, "Store decoded images too.", shown_default="if under 20 GB")
    workers: int | None = setting(
        None, "Build on a local Dask cluster of this size.", panel="Machine", minimum=1, maximum=256
    )
    scheduler: str | None = setting(
        None, "Build on a running Dask cluster: its address or scheduler file."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset is None:
            raise SettingsError("Name the images to cache with --dataset NAME_OR_FOLDER.")
        if self.workers and self.scheduler:
            raise SettingsError("--workers starts a cluster and --scheduler joins one. Give one.")
