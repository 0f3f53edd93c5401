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
from trainer.recipe import LATER_FIELDS, RECIPE_FIELDS, RELEASED_OPTIONS, SELECTIONS, Recipe

_TRUTHS = {"true": "True", "false": "False"}
PROBE = "probe"
TEACHER_WEIGHT = 10.0
_BY_BENCHMARK = ("steps", "eval_every", "tolerance")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(SharedSettings):
    """The flags of `dccl train`, with _ for -. None takes the cache's, the paper's or a default."""

    use_cache: bool = setting(False, "Train from the one cache that fits.", panel="Data")
    cache: Path | None = setting(None, "Train from this cache.")
    out: Path = setting("runs", "Where run folders go.")

    unlabelled: str | None = setting(
        None, "The class folder or label of images that have none. Only --teacher trains on them."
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
    steps: int | None = setting(None, "Steps at most.", minimum=1, maximum=10**9)
    epochs: int | None = setting(
        None, "In place of --steps: passes over the training images.", minimum=1, maximum=100_000
    )
    batch_size: int | None = setting(None, "Images from each source domain in a step.", minimum=1)
    eval_every: int | None = setting(None, "Steps between validations.", minimum=1)
    seed: int | None = setting(
        None, "Of the split, the batches and the heads.", minimum=0, maximum=2**32 - 1
    )
    lr: float | None = setting(None, "The learning rate.", above=0)
    optimizer: str | None = setting(
        None, "SGD has a momentum of 0.9.", choices=("adam", "adamw", "sgd")
    )
    weight_decay: float | None = setting(None, "On every tuned parameter.", minimum=0)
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
    cdc: bool | None = setting(None, "Cross-domain contrast.")
    pma: bool | None = setting(None, "Pre-trained model anchoring.")
    gt: bool | None = setting(None, "Generative transformation.")
    w_cdc: float | None = setting(None, "CDC's weight.", above=0)
    w_pma: float | None = setting(None, "PMA's weight.", above=0)
    w_gt: float | None = setting(None, "GT's weight.", above=0)
    temperature: float | None = setting(None, "CDC's temperature.", above=0)
    pma_temperature: float | None = setting(None, "PMA's temperature.", above=0)
    head_layers: int | None = setting(None, "Layers of each projection head.", minimum=1, maximum=2)
    positives: str | None = setting(
        None, "Where CDC's positives come from.", choices=("any", "same-domain", "other-domains")
    )
    gt_view: str | None = setting(
        None,
        "The tuned view that GT compares; the authors' program takes the other.",
        choices=("same", "other"),
    )
    anchor_backbone: str | None = setting(
        None, "Take PMA's anchors from another timm model; GT is then off."
    )
    anchor_weights: Path | None = setting(None, "That model's weights.")
    paper_lambda: float | None = setting(None, "dccl-paper: the contrastive weight.", above=0)
    paper_beta: float | None = setting(None, "dccl-paper: the generative weight.", above=0)
    pcl_width: int | None = setting(None, "pcl: the encoder's output.", minimum=1, maximum=2**16)
    pcl_alignment: bool | None = setting(None, "pcl: add the positive-alignment loss.")
    probe_init: bool | None = setting(
        None, "Start the classifier from a linear probe on the cache."
    )
    init: Path | None = setting(None, "Go on from the model of this run or export.")
    teacher: Path | None = setting(None, "Also learn the embeddings in this cache, of any network.")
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
        shown_default="on a GPU that has room",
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

    def __post_init__(self) -> None:
        options = dict(self.options)
        for name in options.keys() & self.flags():
            object.__setattr__(self, name, options.pop(name))
        object.__setattr__(self, "options", options)
        super().__post_init__()
        if self.dataset is None and not self.takes_cache:
            slips = [name for name in options if nearest(name, ("dataset", "use_cache"))]
            raise SettingsError(
                no_such_setting(slips[0], self.flags())
                if slips
                else "Name the images with --dataset, or train with --use-cache."
            )
        if self.track_test and self.protocol == "all-domains":
            raise SettingsError("--track-test has no effect: --protocol all-domains has no test.")
        if self.epochs and self.steps:
            raise SettingsError("--epochs and --steps both say how long to train. Give one.")
        if self.init and self.probe_init:
            raise SettingsError("--init and --probe-init both start the classifier. Give one.")
        if self.w_teacher and not self.teacher:
            raise SettingsError("--w-teacher has no effect without --teacher.")
        if self.cuda_graphs and self.compile is False:
            raise SettingsError("--cuda-graphs replays a compiled step. Drop --no-compile.")
        if self.anchor_weights and not self.anchor_backbone:
            raise SettingsError("--anchor-weights has no effect without --anchor-backbone.")
        if self.anchor_backbone and self.gt:
            raise SettingsError("--gt cannot go with --anchor-backbone: their maps differ.")
        if self.probe_init and (self.anchor_backbone or not self.takes_cache):
            raise SettingsError(
                "--probe-init reads the tuned backbone's cached embeddings: it needs --use-cache, "
                "and no --anchor-backbone."
            )

    @property
    def is_probe(self) -> bool:
        return (self.algorithm or "").lower() == PROBE

    @property
    def takes_cache(self) -> bool:
        return self.use_cache or self.cache is not None or self.is_probe

    @classmethod
    def shown_default(cls, name: str) -> str | None:
        is_in_recipe = name in (*RECIPE_FIELDS, *LATER_FIELDS) and name != "augment"
        if not is_in_recipe or getattr(Recipe, name) is None:
            return super().shown_default(name)
        unless = "method's" if name in RELEASED_OPTIONS else "benchmark's" * (name in _BY_BENCHMARK)
        return str(getattr(Recipe, name)).lower() + (unless and f", or the {unless}")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """A key that is no flag is taken for an option of the method."""
        flat = dict(values)
        nested = flat.pop("options") if isinstance(flat.get("options"), dict) else {}
        return cls(options=flat | nested)

    def as_mapping(self) -> dict[str, Any]:
        return super().as_mapping() | dict(self.options)


def with_assignments(flags: dict[str, Any], assignments: list[str]) -> dict[str, Any]:
    """The flags, and what each `--set NAME=VALUE` adds. Quotes keep a value as text."""
    values, fields = dict(flags), TrainSettings.flags()
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        name = name.replace("-", "_")
        if not (name and equals):
            raise SettingsError(f"--set takes NAME=VALUE, not {assignment!r}.")
        if name in values:
            raise SettingsError(f"{name} is given twice. Keep one.")
        values[name] = text
        if name not in fields or value_type(fields[name]) not in (str, Path):
            with suppress(ValueError, SyntaxError):
                values[name] = ast.literal_eval(_TRUTHS.get(text.lower(), text))
    return values


def read_config(path: Path) -> dict[str, Any]:
    """A run's settings. `no_gt = true` is `gt = false`, as --no-gt is on the command line."""
    values = read_toml(path)
    for field in TrainSettings.flags().values():
        negation = f"no_{field.name}"
        if value_type(field) is bool and isinstance(values.get(negation), bool):
            if field.name in values:
                raise SettingsError(f"{path} has both {field.name} and {negation}. Keep one.")
            values[field.name] = not values.pop(negation)
    return values


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f"{path} is not valid TOML: {error}. Text goes in straight quotes, and a Windows path "
            "in single ones."
        ) from error
