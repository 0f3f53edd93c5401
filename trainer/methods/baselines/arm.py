"""Adaptive risk minimization (Zhang et al. 2021), in its contextual form."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone
from trainer.methods import Encode, Erm, Needs, Recipe, Sizes, option
from trainer.methods.stages import stage_names

_GROUP = 8
_HIDDEN = 64


class Arm(Erm):
    """Gives each image a summary of its group as a fourth channel (Zhang et al. 2021)."""

    @dataclass(frozen=True)
    class Config:
        context_rate: float = option(
            1.0, "A factor on the context network's rate; DomainBed's program has 0.", minimum=0
        )

    predicts_in_context = True
    recipe_defaults: ClassVar = {"batch_size": _GROUP}
    search_space: ClassVar = {"batch_size": None}

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        stage_names(recipe, sizes)
        self.context = nn.Sequential()
        for width in (3, _HIDDEN):
            convolution = nn.Conv2d(width, _HIDDEN, 5, padding=2)
            self.context.extend([convolution, nn.BatchNorm2d(_HIDDEN), nn.ReLU()])
        self.context.append(nn.Conv2d(_HIDDEN, 1, 5, padding=2))
        self.rate_factors = {"context": self.config.context_rate}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        reason = "it adds a channel to the pixels"
        return Needs(sources=2, eager_backbone=True, whole_network=reason)

    def edit_backbone(self, backbone: Backbone) -> None:
        first = next(layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
        # The filters for the fourth channel start as the red one's, and are kept apart.
        self.fourth_filters = nn.Parameter(first.weight[:, :1].detach().contiguous().clone())
        first.register_forward_hook(self._add_context)

    def predict_logits(self, encode: Encode, images: Tensor) -> Tensor:
        """As usual. Overriding it has the context network selected and saved too."""
        return super().predict_logits(encode, images)

    def _add_context(self, first: nn.Conv2d, inputs: tuple[Tensor], maps: Tensor) -> Tensor:
        (images,) = inputs
        group = len(images) if len(images) % self.recipe.batch_size else self.recipe.batch_size
        contexts = self.context(images).unflatten(0, (-1, group)).mean(dim=1)
        added = F.conv2d(contexts, self.fourth_filters, None, first.stride, first.padding)
        return maps + added[:, None].expand(-1, group, -1, -1, -1).flatten(0, 1)
