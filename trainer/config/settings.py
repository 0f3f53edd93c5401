"""The flags of `dccl train`, which are also the keys of its TOML files."""

import ast
import dataclasses
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from featcache.errors import SettingsError
from featcache.settings import SharedSettings, nearest, no_such_setting, setting, value_type
from trainer.method_table import PROBE
from trainer.recipe import RECIPE_DEFAULTS, SELECTIONS

TEACHER_WEIGHT = 10.0
# In a sweep, these describe the teacher's cache.
TEACHER_KEYS = {f"teacher_{name}": name for name in ("backbone", "image_size", "weights")}
# Methods' options that have a flag too: `--w-gt X` is short for `--set w_gt=X`.
SHORT_FORMS: dict[str, type] = {
    **dict.fromkeys(("cdc", "pma", "gt"), bool),
    **dict.fromkeys(("w_cdc", "w_pma", "w_gt", "temperature", "pma_temperature"), float),
    "head_layers": int,
    **dict.fromkeys(("positives", "gt_view", "anchor_backbone"), str),
    **dict.fromkeys(("paper_lambda", "paper_beta"), float),
    "pcl_width": int,
    "pcl_alignment": bool,
}

_TRUTHS = {"true": "True", "false": "False"}
_DEEPEST = 16
_BY_BENCHMARK = ("steps", "eval_every", "tolerance")
_BY_SIZE = ("steps", "eval_every", "batch_size")


@dataclass(frozen=True, kw_only=True, init=False)
class TrainSettings(SharedSettings):
    """The flags of `dccl train`, with _ for -. None takes the cache's, the paper's or a default.

    Any other keyword is an option of the method, as those in `options` are.
    """

    use_cache: bool = setting(False, "Train from the one cache that fits.", panel="Data")
    cache: Path | None = setting(None, "Train from this cache.")
    out: Path = setting("runs", "Where run folders go.")

    unlabelled: str | None = setting(
        None,
        "The class folder or label of images that have none. Only --teacher trains on them.",
        shown_default="one called unlabelled or unlabeled",
    )

    test_domain: str | tuple[str, ...] | None = setting(
        None,
        "The held-out domain. Repeat it to hold several out of one run.",
        panel="Protocol",
        shown_default="each in turn",
        repeats=True,
    )
    train_domain: str | tuple[str, ...] | None = setting(
        None, "A source domain; it may be repeated.", shown_default="all others", repeats=True
    )
    protocol: str | None = setting(
        None,
        "Leave a domain out, use a WILDS set's official split, or train on all, to deploy.",
        choices=("leave-one-out", "official", "all-domains"),
        shown_default="official where there is one",
    )
    split: str | None = setting(
        None,
        "How images are divided into training and validation.",
        choices=("grouped", "domainbed"),
        shown_default="grouped; domainbed for a benchmark",
    )
    group_by: str | None = setting(
        None,
        "The table's column whose rows stay on one side of the split.",
        shown_default="group, patient or subject",
    )
    steps: int | None = setting(None, "Steps at most.", minimum=1, maximum=10**9)
    epochs: int | None = setting(
        None, "In place of --steps: passes over the training images.", minimum=1, maximum=100_000
    )
    batch_size: int | None = setting(
        None, "Images from each source domain in a step.", minimum=1, maximum=2**20
    )
    eval_every: int | None = setting(None, "Steps between validations.", minimum=1)
    seed: int | None = setting(
        None, "Of the split, the batches and the heads.", minimum=0, maximum=2**32 - 1
    )
    lr: float | None = setting(None, "The learning rate.", above=0)
    optimizer: str | None = setting(
        None, "SGD has a momentum of 0.9.", choices=("adam", "adamw", "sgd")
    )
    weight_decay: float | None = setting(None, "On every tuned parameter.", minimum=0)
    clip_gradients: float | None = setting(
        None, "The largest norm of an update's gradients, taken together.", above=0
    )
    dropout: float | None = setting(None, "On the embedding, in training.", minimum=0, maximum=0.95)
    schedule: str | None = setting(
        None, "Of the learning rate, after the warm-up.", choices=("constant", "cosine", "linear")
    )
    warmup: int | None = setting(None, "Steps over which the learning rate rises.", minimum=0)
    selection: str | None = setting(
        None, "Which weights a run keeps.", choices=SELECTIONS, shown_default="the method's"
    )
    train_only: str | None = setting(
        None, "Tune only the backbone's parameters that match, as in attn or layer4,layer3."
    )
    lora: int | None = setting(
        None,
        "Train adapters of this rank on a transformer's attention, in place of its weights.",
        minimum=1,
        maximum=1024,
    )
    drop_patches: float | None = setting(
        None,
        "The share of a ViT's stored tokens that a step leaves out, at random.",
        minimum=0,
        maximum=0.95,
        shown_default="0.5 with --views 0 and 196 patches or more",
    )
    domains_per_step: int | None = setting(
        None, "Draw each step from so many of the sources.", minimum=1, shown_default="all"
    )
    label_ratio: float | None = setting(
        None, "The share of training images to keep.", above=0, maximum=1
    )
    tolerance: float | None = setting(
        None, "How far above its floor SWAD's valley ends.", minimum=0
    )
    track_test: bool | None = setting(None, "Log held-out accuracy too, as an oracle curve.")

    algorithm: str | None = setting(
        None, "One that `dccl methods` lists, or your own FILE.py.", panel="Method"
    )
    anchor_weights: Path | None = setting(None, "The weights of --anchor-backbone.")
    probe_init: bool | None = setting(
        None, "Start the classifier from a linear probe on the cache."
    )
    init: Path | None = setting(None, "Warm-start from the model of this run or export.")
    teacher: Path | None = setting(
        None, "Also learn another network's embeddings: its name, or the folder of its cache."
    )
    w_teacher: float | None = setting(
        None, "The teacher's weight.", above=0, shown_default=f"{TEACHER_WEIGHT:g}"
    )

    compile: bool | None = setting(
        None,
        "Pass the step through torch.compile.",
        panel="Machine",
        shown_default="for long work on a GPU",
    )
    cuda_graphs: bool = setting(
        False, "Compile, and replay the step as CUDA graphs. Never yet timed."
    )
    grad_checkpointing: bool | None = setting(
        None,
        "Compute activations twice, to save memory. The batch stays the same.",
        shown_default="on a GPU that is too small",
    )
    resident: bool | None = setting(
        None,
        "Keep all pixels and anchors in the device's memory.",
        shown_default="on a GPU with enough memory",
    )
    loader_threads: int | None = setting(
        None,
        "Threads that read batches ahead.",
        minimum=1,
        maximum=64,
        shown_default="one a core, from 4 to 32",
    )
    # The method's own, as `--set` gives them. Only the method can check them.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __init__(self, /, *, options: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        values = keywords | dict(options or {})
        # `dataclasses.replace(settings, w_gt=1)` passes the old value too, in `options`.
        values |= {name: keywords[name] for name in keywords.keys() - self.flags().keys()}
        for name, field in self.flags().items():
            value = values.pop(name) if name in values else field.default_factory()  # type: ignore[operator]
            object.__setattr__(self, name, value)
        not_given = {name for name in SHORT_FORMS if values.get(name) is None}
        object.__setattr__(self, "options", {k: v for k, v in values.items() if k not in not_given})
        self.__post_init__()
        if self.dataset is None and not self.takes_cache:
            slips = [name for name in self.options if nearest(name, ("dataset", "use_cache"))]
            raise SettingsError(
                no_such_setting(slips[0], self.flags())
                if slips
                else "Name the images with --dataset, or train with --use-cache."
            )
        if self.cuda_graphs and self.compile is False:
            raise SettingsError("--cuda-graphs replays a compiled step. Drop --no-compile.")
        if problems := conflicts(self.as_mapping()):
            raise SettingsError("\n".join(problems.values()))

    @property
    def takes_cache(self) -> bool:
        return takes_cache(self.as_mapping())

    @classmethod
    def shown_default(cls, name: str) -> str | None:
        if name in ("augment", "drop_patches") or RECIPE_DEFAULTS.get(name) is None:
            return super().shown_default(name)
        default = str(RECIPE_DEFAULTS[name]).lower()
        if name in _BY_BENCHMARK:
            default += ", or the benchmark's"
        return f"{default}; less for a small dataset of your own" if name in _BY_SIZE else default

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        flat = dict(values)
        nested = flat.pop("options") if isinstance(flat.get("options"), dict) else {}
        return cls(options=flat | nested)

    def as_mapping(self) -> dict[str, Any]:
        return super().as_mapping() | dict(self.options)


# The type of each value that has a flag.
FLAG_TYPES = {
    name: value_type(field) for name, field in TrainSettings.flags().items()
} | SHORT_FORMS


def is_probe(values: Mapping[str, Any]) -> bool:
    return bool(values.get("algorithm", "").lower() == PROBE)


def takes_cache(values: Mapping[str, Any]) -> bool:
    return bool(values.get("use_cache") or values.get("cache") or is_probe(values))


def conflicts(values: Mapping[str, Any]) -> dict[str, str]:
    """The settings that others leave without effect under any method, each with the reason."""
    given = {name for name, value in values.items() if value}
    problems = {}
    if "track_test" in given and values.get("protocol") == "all-domains":
        problems["track_test"] = "--track-test has no effect: --protocol all-domains has no test."
    if {"epochs", "steps"} <= given:
        problems["steps"] = "--epochs and --steps both say how long to train. Give one."
    if "w_teacher" in given and "teacher" not in given:
        problems["w_teacher"] = "--w-teacher has no effect without --teacher."
    if "drop_patches" in given and not takes_cache(values):
        problems["drop_patches"] = "--drop-patches has no effect without a cache of tokens."
    if "anchor_weights" in given and "anchor_backbone" not in given:
        problems["anchor_weights"] = "--anchor-weights has no effect without --anchor-backbone."
    if {"anchor_backbone", "gt"} <= given:
        problems["gt"] = "--gt cannot go with --anchor-backbone: their maps differ."
    if {"init", "probe_init"} <= given:
        problems["probe_init"] = "--init and --probe-init both start the classifier. Give one."
    elif given & {"probe_init", "tune_last", "lora"} == {"probe_init"} and (
        "anchor_backbone" in given or not takes_cache(values)
    ):
        problems["probe_init"] = (
            "--probe-init reads the backbone's own cached embeddings: it needs --use-cache, and no "
            "--anchor-backbone."
        )
    return problems


def with_assignments(flags: dict[str, Any], assignments: list[str]) -> dict[str, Any]:
    """The flags, and what each `--set NAME=VALUE` adds. Quotes keep a value as text."""
    values = dict(flags)
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        name = name.replace("-", "_")
        if not (name and equals):
            raise SettingsError(f"--set takes NAME=VALUE, not {assignment!r}.")
        if name in values:
            raise SettingsError(f"{name} is given twice. Keep one.")
        values[name] = text
        if FLAG_TYPES.get(name) not in (str, Path):
            # What is no plain value stays text, which its option then takes or refuses.
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                value = ast.literal_eval(_TRUTHS.get(text.lower(), text))
                _check_size(value)
                values[name] = value
    return values


def read_config(path: Path) -> dict[str, Any]:
    """A run's settings. `no_gt = true` is `gt = false`, as --no-gt is on the command line."""
    values = read_toml(path)
    for name, kind in FLAG_TYPES.items():
        negation = f"no_{name}"
        if kind is bool and isinstance(values.get(negation), bool):
            if name in values:
                raise SettingsError(f"{path} has both {name} and {negation}. Keep one.")
            values[name] = not values.pop(negation)
    return values


def read_toml(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check_size(document)
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f"{path} is not valid TOML: {error}. Text goes in straight quotes, and a Windows path "
            "in single ones."
        ) from error
    except RecursionError as error:
        raise SettingsError(f"{path} nests lists or tables over {_DEEPEST} deep.") from error
    except ValueError as error:  # also Python's own limit on digits
        raise SettingsError(f"{path} has a whole number of more than 64 bits.") from error
    return document


def _check_size(value: object, depth: int = 0) -> None:
    """Past these sizes a value could not even be quoted in an error."""
    if depth > _DEEPEST:
        raise RecursionError
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError
    if isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            _check_size(item, depth + 1)
