"""Deep CORAL (Sun and Saenko 2016), with DomainBed's added term for the means."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from trainer.losses.domains import mean_gap
from trainer.methods import Batch, Encode, Erm, Needs, Recipe, Sizes, option


class Coral(Erm):
    """Matches the means and covariances of the sources' embeddings (Sun and Saenko 2016)."""

    @dataclass(frozen=True)
    class Config:
        gamma: float = option(1.0, "The weight of the gap between sources.", minimum=0)

    compiles_whole = True
    search_space: ClassVar = {"gamma": lambda random: 10 ** random.uniform(-1, 1)}
    search_names: ClassVar = {"gamma": "mmd_gamma"}

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.weights = {"gap": self.config.gamma}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2, batch_size=2)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        embeddings = encode(batch.fresh[0]).embedding
        ce = F.cross_entropy(self.classifier(embeddings), batch.labels)
        return {"ce": ce, "gap": self.gap(batch.by_source(embeddings))}

    @staticmethod
    def gap(embeddings: Tensor) -> Tensor:
        """Of (sources, images, D): the mean over pairs of sources."""
        sources, images, width = embeddings.shape
        means = embeddings.mean(dim=1, keepdim=True)
        centred = (embeddings - means).flatten(0, 1)
        # Covariances are compared through the rows' products: B x B numbers, and not D x D.
        kernel = (centred @ centred.T * (images / (images - 1) / width)).square()
        # Twice the variance over sources is the mean squared gap between two of them.
        return 2 * means.var(dim=0).mean() + mean_gap(kernel, sources)
