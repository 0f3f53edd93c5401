"""Edits to the maps inside a ResNet or a RegNet."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from featcache.backbones.backbone import Backbone
from featcache.errors import SettingsError
from trainer.methods.base import Sizes
from trainer.recipe import Recipe

Edit = Callable[[Tensor], Tensor]  # of (B, C, H, W) maps, in float32

_STAGES = (["layer1", "layer2", "layer3", "layer4"], ["s1", "s2", "s3", "s4"])


def stage_names(recipe: Recipe, sizes: Sizes) -> list[str]:
    """Refuses a backbone of another family."""
    names = list(sizes.backbone.taps)[1:]
    if names not in _STAGES:
        raise SettingsError(
            f"{recipe.algorithm} is defined on a ResNet or a RegNet. Name one with --backbone."
        )
    return names


@contextmanager
def edited(backbone: Backbone, edits: Mapping[str, Edit]) -> Iterator[None]:
    """Within this, the output of each module that is named goes through its edit."""

    def apply(edit: Edit, module: nn.Module, inputs: object, maps: Tensor) -> Tensor:
        return edit(maps.float()).to(maps.dtype)

    with ExitStack() as hooks:
        for name, edit in edits.items():
            module = backbone.network.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(partial(apply, edit)))
        yield


def style(maps: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of each image's channels, as (B, C, 1, 1)."""
    variance = maps.var(dim=(2, 3), keepdim=True)
    return maps.mean(dim=(2, 3), keepdim=True), (variance + epsilon).sqrt()
