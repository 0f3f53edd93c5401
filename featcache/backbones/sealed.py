"""Tokens in the place of images. They can be regrouped and encoded, but not taken for pixels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from featcache.errors import SettingsError

# These leave each image's tokens as they are, if the result ends in the same two sizes.
_REGROUPING = {
    *("cat", "concat", "stack", "split", "tensor_split", "chunk", "unbind", "index_select"),
    *("reshape", "view", "flatten", "unflatten", "repeat_interleave"),
    *("clone", "detach", "contiguous"),
}
_FACTS = {"shape", "size", "device", "dtype", "is_cuda", "new_zeros", "new_ones", "new_empty"}
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul")


class NotPixelsError(SettingsError):
    def __init__(self, operation: str) -> None:
        super().__init__(operation)
        self.operation = operation

    def __str__(self) -> str:
        return (
            f"The method treats a view as pixels, with `{self.operation}`, but with --tune-last a "
            "view is the tokens that enter the trained blocks. Train it without --tune-last, and "
            "without a cache of tokens."
        )


class SealedTokens:
    """Holds (..., positions, C), with an image at each place of the leading axes."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens = tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator["SealedTokens"]:
        return (self[place] for place in range(len(self)))

    def __getitem__(self, place: Any) -> Any:
        axes = place if isinstance(place, tuple) else (place,)
        if len(axes) > self.tokens.ndim - 2 or any(axis is Ellipsis for axis in axes):
            raise NotPixelsError("[...]")
        return SealedTokens(self.tokens[place])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in _FACTS:
            return getattr(self.tokens, name)
        if name not in _REGROUPING:
            raise NotPixelsError(name)
        return partial(_regrouped, name, _method(name), self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function.__name__ not in _REGROUPING:
            raise NotPixelsError(function.__name__)
        return _regrouped(function.__name__, function, *arguments, **(keywords or {}))


def _refusal(operation: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise NotPixelsError(operation)

    return refuse


for _name in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), "neg", "gt", "lt", "setitem"):
    setattr(SealedTokens, f"__{_name}__", _refusal(_name))


def _method(name: str) -> Callable[..., Any]:
    return lambda tokens, *arguments, **keywords: getattr(tokens, name)(*arguments, **keywords)


def _regrouped(name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    given = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, SealedTokens)]
    arguments, keywords = tree_map_only(SealedTokens, unsealed, (arguments, keywords))
    result = function(*arguments, **keywords)
    if any(part.shape[-2:] != given[0].shape[-2:] for part in tree_leaves(result)):
        raise NotPixelsError(name)
    return tree_map_only(torch.Tensor, SealedTokens, result)


def sealed(tokens: Tensor) -> Tensor:
    """It stands in for a tensor of images."""
    return cast(Tensor, SealedTokens(tokens))


def unsealed(view: Tensor | SealedTokens) -> Tensor:
    return view.tokens if isinstance(view, SealedTokens) else view
