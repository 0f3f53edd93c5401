"""The numbers of one method on one dataset, with every default filled in."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

CHOSEN_DOMAINS = "chosen-domains"  # the protocol of any sources and targets but leave-one-out
SELECTIONS = ("swad", "best-validation", "last", "best-average")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`TrainSettings` describes each field. A known benchmark or a method may change a default."""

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
    optimizer: str = "adam"
    weight_decay: float = 0.0
    dropout: float = 0.0
    schedule: str = "constant"
    warmup: int = 0
    selection: str | None = None  # the method's own
    flip: bool = True
    train_only: str | None = None
    domains_per_step: int | None = None
    clip_gradients: float | None = None
    tune_last: int | None = None
    lora: int | None = None
    drop_patches: float = 0.0
    config: Any = None  # the method's options, as its `Config`

    @property
    def is_partial(self) -> bool:
        """Whether only the last blocks or adapters train."""
        return bool(self.tune_last or self.lora)

    if not TYPE_CHECKING:  # so that mypy holds our own methods to `config`

        def __getattr__(self, name):
            """A method that borrows `options` reads them here."""
            if name in getattr(self.config, "__dataclass_fields__", ()):
                return getattr(self.config, name)
            raise AttributeError(f"{name!r} is no setting, and no option of {self.algorithm}.")


RECIPE_DEFAULTS = {
    field.name: field.default for field in dataclasses.fields(Recipe) if field.name != "config"
}


def seed_hash(*values: int | str) -> int:
    """As DomainBed seeds its splits and its draws."""
    return int(hashlib.md5(str(values).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31
