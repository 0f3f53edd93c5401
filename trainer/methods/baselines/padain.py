"""Permuted AdaIN (Nuriel et al. 2021)."""

from dataclasses import dataclass

from torch import Tensor, nn

from featcache.backbones.backbone import Backbone
from trainer.methods import Batch, Encode, Erm, Needs, Recipe, Sizes, option
from trainer.methods.sampling import chosen, permutation
from trainer.methods.stages import edited, stage_names, style

_EPSILON = 1e-5


class PermutedAdaIn(Erm):
    """Now and then swaps channel statistics between images (Nuriel et al. 2021)."""

    @dataclass(frozen=True)
    class Config:
        probability: float = option(0.01, "That a convolution swaps.", minimum=0, maximum=1)

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        stage_names(recipe, sizes)

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(eager_backbone=True, whole_network="it edits the maps of all the lower layers")

    def edit_backbone(self, backbone: Backbone) -> None:
        """The sites lie between a convolution and its batch norm, so those must not be folded."""
        self.sites = [
            name
            for name, module in backbone.network.named_modules()
            if isinstance(module, nn.Conv2d) and "downsample" not in name
        ]

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        sites = chosen(self.sites, self.config.probability)
        with edited(encode.backbone, dict.fromkeys(sites, swapped)):
            return super().forward(encode, batch)


def swapped(maps: Tensor) -> Tensor:
    if maps.shape[2:] == (1, 1):
        return maps
    partners = permutation(len(maps), maps.device)
    mean, deviation = style(maps, _EPSILON)
    new_mean, new_deviation = mean.detach()[partners], deviation.detach()[partners]
    return (maps - mean) * (new_deviation / (deviation + _EPSILON)) + new_mean
