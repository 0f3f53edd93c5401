"""A network's blocks, and the tokens that enter one of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from timm.models import RegNet, ResNet
from torch import Tensor, nn

from featcache.errors import SettingsError
from featcache.text import counted


def block_names(network: nn.Module) -> list[str]:
    """A transformer's blocks, or a convolutional network's stages, in order."""
    if isinstance(network, ResNet):
        return ["layer1", "layer2", "layer3", "layer4"]
    if isinstance(network, RegNet):
        return ["s1", "s2", "s3", "s4"]
    for name in ("blocks", "stages", "layers"):
        blocks = getattr(network, name, None)
        if isinstance(blocks, nn.Sequential | nn.ModuleList):
            return [f"{name}.{child}" for child, _ in blocks.named_children()]
    return []


def last_blocks(backbone: str, network: nn.Module, count: int) -> list[str]:
    names = block_names(network)
    if not names:
        raise SettingsError(
            f"--tune-last needs a network that is a row of blocks or stages, unlike {backbone}."
        )
    if count > len(names):
        raise SettingsError(
            f"--tune-last {count} is too many: {backbone} has {counted(len(names), 'block')}."
        )
    return names[-count:]


def as_tokens(network: nn.Module, block_input: Tensor) -> Tensor:
    """(B, positions, C). A map's positions go row by row."""
    if block_input.ndim == 3:
        return block_input
    if getattr(network, "output_fmt", None) == "NHWC":
        return block_input.flatten(1, 2)
    return block_input.flatten(2).mT


@contextmanager
def tokens_entering(network: nn.Module, block: str) -> Iterator[list[Tensor]]:
    """Within this, each pass adds that block's input to the list."""
    tokens: list[Tensor] = []

    def keep(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        # A copy, since a block may begin with an activation in place.
        tokens.append(as_tokens(network, inputs[0]).clone())

    with network.get_submodule(block).register_forward_pre_hook(keep):
        yield tokens
