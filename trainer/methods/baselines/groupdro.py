"""GroupDRO (Sagawa et al. 2020), with the source domains as its groups."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from trainer.losses.domains import risks
from trainer.methods import Batch, Encode, Erm, Needs, Recipe, Sizes, option


class GroupDro(Erm):
    """Shifts weight to the sources with the highest loss (Sagawa et al. 2020)."""

    @dataclass(frozen=True)
    class Config:
        eta: float = option(0.01, "How fast the sources' weights move.", minimum=0)

    search_space: ClassVar = {"eta": lambda random: 10 ** random.uniform(-3, -1)}
    search_names: ClassVar = {"eta": "groupdro_eta"}
    log_shares: Tensor  # logarithms, so that a share cannot underflow for good

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.register_buffer("log_shares", torch.zeros(len(sizes.sources)))

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2, every_source=True)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        logits = self.classifier(encode(batch.fresh[0]).embedding)
        losses = risks(logits, batch.labels, batch.source_count)
        self.log_shares = (self.log_shares + self.config.eta * losses.detach()).log_softmax(dim=0)
        return {"ce": (self.log_shares.exp() * losses).sum()}
