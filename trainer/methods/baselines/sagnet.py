"""Style-agnostic networks (Nam et al. 2021), on the embedding, as DomainBed runs them."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from featcache.backbones.backbone import Backbone
from trainer.methods import Batch, Encode, Erm, Optimizers, Recipe, Sizes, option
from trainer.methods.sampling import shuffled

_EPSILON = 1e-5


class SagNet(Erm):
    """Classifies content, and keeps the class out of style (Nam et al. 2021)."""

    @dataclass(frozen=True)
    class Config:
        adversity: float = option(0.1, "The weight of confusing the style head.", minimum=0)

    search_space: ClassVar = {"adversity": lambda random: 10 ** random.uniform(-2, 1)}
    search_names: ClassVar = {"adversity": "sag_w_adv"}

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.style_head = nn.Linear(sizes.backbone.width, sizes.classes)

    def build_optimizers(self, backbone: Backbone) -> dict[str, Optimizer]:
        parts = {"backbone": backbone, "classifier": self.classifier, "style": self.style_head}
        return {
            name: Optimizers.new(self.recipe, part.parameters()) for name, part in parts.items()
        }

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        images, labels = batch.fresh[0], batch.labels
        ce = F.cross_entropy(self.classifier(with_mixed_style(encode(images).embedding)), labels)
        optimizers.descend(ce, "backbone", "classifier")

        embeddings = encode(images).embedding  # serves twice: the backbone does not move between
        style = F.cross_entropy(self.style_head(with_other_content(embeddings.detach())), labels)
        optimizers.descend(style, "style")

        confusion = -self.style_head(with_other_content(embeddings)).log_softmax(dim=1).mean()
        optimizers.descend(self.config.adversity * confusion, "backbone")
        return {"ce": ce, "style": style, "confusion": confusion}


def with_mixed_style(embeddings: Tensor) -> Tensor:
    content, style = _parted(embeddings)
    shares = torch.rand(len(style), 1, device=style.device)
    return _joined(content, shuffled(style).lerp(style, shares))


def with_other_content(embeddings: Tensor) -> Tensor:
    content, style = _parted(embeddings)
    return _joined(shuffled(content.detach()), style)


def _parted(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Style is each row's mean and variance, and content is the rest."""
    variance, mean = torch.var_mean(embeddings, dim=1, keepdim=True)
    return (embeddings - mean) / (variance + _EPSILON).sqrt(), torch.cat([mean, variance], dim=1)


def _joined(content: Tensor, style: Tensor) -> Tensor:
    mean, variance = style.chunk(2, dim=1)
    return content * (variance + _EPSILON).sqrt() + mean
