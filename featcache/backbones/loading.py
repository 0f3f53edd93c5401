"""Making sure that a checkpoint fills a whole network.

Without a classifier timm loads leniently, and leaves random whatever a checkpoint lacks. So every
tensor is set to NaN before the load, and none may be NaN after it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from timm.models import _builder
from torch import Tensor, nn

_timm_lock = threading.Lock()


def learnt(network: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in network.state_dict().items() if value.is_floating_point()}


def blank(network: Any) -> None:
    # These two were published without timm's last norm, whose scale of 1 and shift of 0 must stay.
    has_no_last_norm = network.pretrained_cfg.get("tag") in ("fcmae", "msft_florence2")
    for key, tensor in learnt(network).items():
        if not (has_no_last_norm and key.startswith("head.norm.")):
            tensor.fill_(float("nan"))


def still_blank(network: nn.Module) -> list[str]:
    return [key for key, tensor in learnt(network).items() if tensor.isnan().any()]


def unprefixed(state: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """The part under a wrapper's prefix, such as `model.`, if just one has the whole network."""
    own = list(learnt(network))
    candidates = (key.removesuffix(own[0]) for key in state if f".{key}".endswith(f".{own[0]}"))
    prefixes = [prefix for prefix in candidates if all(prefix + key in state for key in own)]
    if len(prefixes) != 1:
        return state
    (prefix,) = prefixes
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


@contextmanager
def timm_loading_onto_blanks() -> Iterator[list[str]]:
    """Within this, timm blanks a network before it loads it. Gives the keys that it loaded from.

    timm has no hook between making and loading, and only it knows each model's key filter.
    """
    keys: list[str] = []

    def load(network: nn.Module, *, filter_fn: Callable[..., Any] | None, **options: Any) -> None:
        def filtered(state: dict[str, Tensor], *model: nn.Module) -> dict[str, Tensor]:
            state = unprefixed(state, network)
            state = filter_fn(state, *model) if filter_fn else state
            keys.extend(state)
            return state

        blank(network)
        timms_load(network, filter_fn=filtered, **options)

    with _timm_lock:
        timms_load = _builder.load_pretrained
        vars(_builder)["load_pretrained"] = load
        try:
            yield keys
        finally:
            vars(_builder)["load_pretrained"] = timms_load
