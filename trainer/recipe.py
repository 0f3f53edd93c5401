"""The numbers of one method on one dataset, with every default filled in."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

CHOSEN_DOMAINS = "chosen-domains"  # the protocol of any sources and targets but leave-one-out
SELECTIONS = ("swad", "best-validation", "last", "best-average")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the paper's for VLCS; a known benchmark brings its own differences.

    `TrainSettings` describes each field.
    """

    algorithm: str = "dccl"
    steps: int = 5000
    batch_size: int = 32
    eval_every: int = 100
    seed: int = 0
    lr: float = 5e-5
    label_ratio: float = 1.0
    augment: str = "standard"
    tolerance: float = 0.3
    probe_init: bool = False
    track_test: bool = False
    config: Any = None  # the method's `Config`

    # These came later. One enters a run's name and record only when it is not at this value.
    optimizer: str = "adam"
    weight_decay: float = 0.0
    dropout: float = 0.0
    schedule: str = "constant"
    warmup: int = 0
    selection: str | None = None  # the method's own
    flip: bool = True
    train_only: str | None = None
    domains_per_step: int | None = None

    # The options that were released as flags, which any method may read here. Their order is
    # part of runs' names. A new option goes in its method's `Config` alone.
    cdc: bool = True
    pma: bool = True
    gt: bool = True
    w_cdc: float = 1.0
    w_pma: float = 1.0
    w_gt: float = 0.05
    temperature: float = 0.1
    pma_temperature: float = 0.2
    head_layers: int = 1
    positives: str = "any"
    gt_view: str = "same"
    anchor_backbone: str | None = None
    paper_lambda: float = 1.0
    paper_beta: float = 0.05
    pcl_width: int = 512
    pcl_alignment: bool = False

    def __post_init__(self) -> None:
        if self.config is not None:  # a method may have replaced a flag's value
            names = [field.name for field in dataclasses.fields(self.config)]
            flags = {name: getattr(self, name) for name in names if name in RECIPE_FIELDS}
            object.__setattr__(self, "config", dataclasses.replace(self.config, **flags))


_FIELDS = tuple(field.name for field in dataclasses.fields(Recipe))
RELEASED_OPTIONS = _FIELDS[_FIELDS.index("cdc") :]
RECIPE_FIELDS = _FIELDS[: _FIELDS.index("config")] + RELEASED_OPTIONS
LATER_FIELDS = _FIELDS[_FIELDS.index("config") + 1 : _FIELDS.index("cdc")]


def seed_hash(*values: int | str) -> int:
    """As DomainBed seeds its splits and its draws."""
    return int(hashlib.md5(str(values).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31
