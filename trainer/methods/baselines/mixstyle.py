"""MixStyle (Zhou et al. 2021), as SWAD's program runs it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.methods import Batch, Encode, Erm, Needs, Recipe, Sizes, option
from trainer.methods.sampling import beta, chosen, permutation
from trainer.methods.stages import edited, stage_names, style


class MixStyle(Erm):
    """Blends the channel statistics of two images in the early stages (Zhou et al. 2021)."""

    @dataclass(frozen=True)
    class Config:
        probability: float = option(0.5, "That a stage mixes a batch.", minimum=0, maximum=1)
        alpha: float = option(0.1, "A blend's share is drawn from Beta(alpha, alpha).", above=0)
        across_domains: bool = option(False, "Take each partner from another source.")

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.sites = stage_names(recipe, sizes)[:3]

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        fewest = 2 if recipe.config.across_domains else 1
        reason = "it blends the maps of the early stages"
        return Needs(sources=fewest, batch_size=fewest, eager_backbone=True, whole_network=reason)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        passes, losses = [(batch.fresh[0], batch.labels)], []
        if self.config.across_domains:
            images, labels = (_half_and_half(batch.by_source(values)) for values in passes[0])
            passes = list(zip(images, labels, strict=True))
        for images, labels in passes:
            sites = chosen(self.sites, self.config.probability)
            with edited(encode.backbone, dict.fromkeys(sites, self.mixed)):
                losses.append(F.cross_entropy(self.classifier(encode(images).embedding), labels))
        return {"ce": torch.stack(losses).mean()}

    def mixed(self, maps: Tensor) -> Tensor:
        if maps.shape[2:] == (1, 1):
            return maps
        draw = _across_halves if self.config.across_domains else permutation
        partners = draw(len(maps), maps.device)
        shares = beta(self.config.alpha, (len(maps), 1, 1, 1), maps.device)
        mean, deviation = style(maps.detach(), 1e-6)
        new_mean, new_deviation = (
            moment[partners].lerp(moment, shares) for moment in (mean, deviation)
        )
        return (maps - mean) * (new_deviation / deviation) + new_mean


def _half_and_half(by_source: Tensor) -> Tensor:
    """The first half of each source, with the second half of the next."""
    half = by_source.shape[1] // 2
    return torch.cat([by_source[:, :half], by_source[:, half:].roll(-1, dims=0)], dim=1)


def _across_halves(count: int, device: torch.device) -> Tensor:
    half = count // 2
    of_first, of_second = (permutation(count - half, device) for _ in range(2))
    return torch.cat([half + of_first[:half], of_second % half])
