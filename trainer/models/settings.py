"""The flags of the commands that use a trained model."""

from dataclasses import dataclass
from pathlib import Path

from featcache.errors import SettingsError
from featcache.settings import PRECISIONS, Settings, setting


@dataclass(frozen=True, kw_only=True)
class UseSettings(Settings):
    dataset: str | None = setting(
        None,
        "A known name, a CSV file, a folder of domains, or one of classes.",
        panel="Data",
        shown_default="the run's own",
    )
    cache: Path | None = setting(None, "Read the images from this cache.")
    data_dir: Path = setting("data", "Where named datasets lie.", variable="DCCL_DATA")
    skip_unreadable: bool = setting(False, "Leave out files that are no image.")
    algorithm: str | None = setting(
        None, "The method's FILE.py, for a model that predicts with its own code.", panel="Method"
    )
    weights: Path | None = setting(
        None, "The pre-trained weights that the model names, if their file has moved."
    )
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", panel="Machine")
    precision: str = setting(
        "auto",
        "The number format inside the network.",
        choices=PRECISIONS,
        shown_default="the run's, if this device has it; an export's is fp32",
    )


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(Settings):
    top: int | None = setting(
        None, "Also give this many of the likeliest classes.", panel="Answers", minimum=1
    )
    unknown: float | None = setting(
        None,
        'Answer "unknown" under the threshold that rejects this share of source validation, '
        "such as 0.05.",
        panel="Answers",
        above=0,
        maximum=1,
    )


def check_output(flag: str, path: Path | None, suffix: str) -> None:
    if path and (path.suffix.lower() != suffix or path.is_dir()):
        raise SettingsError(f"{flag} must name a {suffix} file, and is {path}.")
