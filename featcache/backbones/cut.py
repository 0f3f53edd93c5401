"""Running a network in two parts: its frozen blocks, and the last ones from their tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor, nn

from featcache.backbones.blocks import as_tokens, last_blocks, tokens_entering
from featcache.backbones.class_token import class_token_after, embeds_class_token, structure
from featcache.backbones.sources import first_line
from featcache.errors import SettingsError

_ROUNDING = 1e-3  # in float32, relative to the embedding's length


class _ReachedError(Exception):
    """Ends a pass at the cut."""

    def __init__(self, block_input: Tensor) -> None:
        self.block_input = block_input


class _Arguments(nn.Module):
    """What a block takes beside its tokens, such as rotary positions. No image changes it."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        super().__init__()
        self._arguments, self._keywords = list(arguments), dict(keywords)
        for key, value in (*enumerate(arguments), *keywords.items()):
            if isinstance(value, Tensor):  # a buffer, to follow the network to its device
                self.register_buffer(f"given_{key}", value.clone(), persistent=False)

    def forward(self, function: Callable[..., Tensor], tokens: Tensor) -> Tensor:
        arguments = [self._current(key, value) for key, value in enumerate(self._arguments)]
        keywords = {key: self._current(key, value) for key, value in self._keywords.items()}
        return function(tokens, *arguments, **keywords)

    def _current(self, key: int | str, value: Any) -> Any:
        return getattr(self, f"given_{key}") if isinstance(value, Tensor) else value


class Cut(nn.Module):
    """How a network goes on from the input of its last blocks. It holds none of the layers."""

    def __init__(self, network: Any, blocks: list[str], image: Tensor) -> None:
        """Learns that from one pass of a normalised image."""
        super().__init__()
        self.blocks = blocks
        self.arguments = nn.ModuleList()
        inputs: list[Tensor] = []
        later: list[str] = []

        def note_block(block: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
            inputs.append(given[0])
            self.arguments.append(_Arguments(given[1:], named))

        def note_child(name: str, *_: object) -> None:
            if len(inputs) == len(blocks) and name not in blocks:
                later.append(name)

        with ExitStack() as hooks:
            for block in map(network.get_submodule, blocks):
                hooks.enter_context(block.register_forward_pre_hook(note_block, with_kwargs=True))
            for name, child in network.named_children():
                hooks.enter_context(child.register_forward_pre_hook(partial(note_child, name)))
            features = network.forward_features(image)
            self._before_head = list(later)
            network.forward_head(features)
        self.layers = list(dict.fromkeys([*blocks, *later]))  # all that runs from the cut on
        self.token_shape = tuple(as_tokens(network, inputs[0]).shape[1:])
        self._input_shape = tuple(inputs[0].shape[1:])
        self._is_channels_last = getattr(network, "output_fmt", None) == "NHWC"
        self._checked_structure: list[object] | None = None

    def is_above(self, name: str) -> bool:
        """Of a module or a tensor, by its name in the network."""
        return any(name == layer or name.startswith(f"{layer}.") for layer in self.layers)

    def embeds_class_token(self, network: nn.Module) -> bool:
        """Only for the very layers that were checked. A method's may read or edit other tokens."""
        if not embeds_class_token(network, network.get_submodule(self.blocks[-1])):
            return False
        return self._last_structure(network) == self._checked_structure

    def check_class_token(self, network: nn.Module, values: Tensor, expected: Tensor) -> None:
        """Allows that shorter pass if it gives `expected` from the last block's input."""
        if not embeds_class_token(network, network.get_submodule(self.blocks[-1])):
            return
        with suppress(IndexError):  # a distilled DeiT reads its second token too
            actual = self.after_last(network, self.last(network, values, class_token=True))
            if _agrees(actual, expected):
                self._checked_structure = self._last_structure(network)

    @torch.no_grad()
    def tokens(self, network: nn.Module, images: Tensor) -> Tensor:
        """The frozen blocks' pass, over normalised images."""

        def stop(block: nn.Module, inputs: tuple[Any, ...]) -> None:
            raise _ReachedError(inputs[0])

        first = network.get_submodule(self.blocks[0])
        with first.register_forward_pre_hook(stop, prepend=True):
            try:
                network(images)
            except _ReachedError as reached:
                return as_tokens(network, reached.block_input)
        raise RuntimeError(f"The pass did not reach {self.blocks[0]}.")

    def before_last(self, network: nn.Module, tokens: Tensor) -> Tensor:
        """The last block's input."""
        values = self._as_input(tokens)
        for number, name in enumerate(self.blocks[:-1]):
            values = self.arguments[number](network.get_submodule(name), values)
        return values

    def last(self, network: nn.Module, values: Tensor, *, class_token: bool = False) -> Tensor:
        block = network.get_submodule(self.blocks[-1])
        output: Tensor = self.arguments[-1](
            partial(class_token_after, block) if class_token else block, values
        )
        return output

    def after_last(self, network: Any, values: Tensor) -> Tensor:
        """The network's own output."""
        for name in self._before_head:
            values = network.get_submodule(name)(values)
        output: Tensor = network.forward_head(values)
        return output

    def _last_structure(self, network: nn.Module) -> list[object]:
        names = self.layers[len(self.blocks) - 1 :]
        return [structure(network.get_submodule(name)) for name in names]

    def _as_input(self, tokens: Tensor) -> Tensor:
        if len(self._input_shape) == 2:
            return tokens
        tokens = tokens.clone()  # a stage may begin with an activation in place
        if self._is_channels_last:
            return tokens.unflatten(1, self._input_shape[:2])  # type: ignore[no-any-return]
        return tokens.unflatten(1, self._input_shape[1:]).permute(0, 3, 1, 2)  # type: ignore[no-any-return]


@torch.no_grad()
def find_cut(backbone: Any, count: int) -> Cut:
    """Before the last `count` blocks of a `Backbone`, checked against the whole pass."""
    name, network, size = backbone.name, backbone.network, backbone.image_size
    blocks = last_blocks(name, network, count)
    refusal = f"--tune-last cannot run {name} from the input of {blocks[0]}"
    remedy = "Use a ViT, EVA, Swin, ConvNeXt, ResNet or RegNet, or freeze layers with --train-only."
    # Two images, so that whatever else a block takes from an image shows as a difference.
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 1, 3, size, size, generator=generator).to(backbone.mean.device)
    try:
        cut = Cut(network, blocks, first)
        with tokens_entering(network, blocks[0]) as entered:
            expected = network(second)
        values = cut.before_last(network, entered[0].repeat(2, 1, 1))
        actual = cut.after_last(network, cut.last(network, values))
        agrees = _agrees(actual, expected)
        cut.check_class_token(network, values, expected)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as failure:
        raise SettingsError(f"{refusal}: {first_line(failure)}. {remedy}") from failure
    finally:
        backbone.take_maps()
    if not agrees:
        raise SettingsError(f"{refusal}: that gives another result than its whole pass. {remedy}")
    return cut


def _agrees(actual: Tensor, expected: Tensor) -> bool:
    """Values that are not finite pass, for the build or the run to name as such."""
    return not (actual - expected).norm() > _ROUNDING * expected.norm()


class LateMaps(Sequence[Tensor]):
    """Maps of which the last is computed only if it is read. Until then its input stands there."""

    def __init__(self, maps: Sequence[Tensor], last_block: Callable[[Tensor], Tensor]) -> None:
        self._maps = list(maps)
        self._last_block: Callable[[Tensor], Tensor] | None = last_block

    def __len__(self) -> int:
        return len(self._maps)

    @overload
    def __getitem__(self, place: int) -> Tensor: ...

    @overload
    def __getitem__(self, place: slice) -> list[Tensor]: ...

    def __getitem__(self, place: int | slice) -> Tensor | list[Tensor]:
        return self._computed()[place]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._computed())

    def _computed(self) -> list[Tensor]:
        if self._last_block is not None:
            self._maps = [*self._maps[:-1], self._last_block(self._maps[-1])]
            self._last_block = None
        return self._maps
