"""IRM (Arjovsky et al. 2019), as DomainBed runs it."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from trainer.methods import Batch, Encode, Erm, Needs, Optimizers, Recipe, option


class Irm(Erm):
    """Asks for a classifier that is at its best in every source (Arjovsky et al. 2019)."""

    @dataclass(frozen=True)
    class Config:
        penalty: float = option(100.0, "The penalty's weight after the annealing.", minimum=0)
        anneal_steps: int = option(500, "The first steps, at a weight of 1.", minimum=0)

    step_options = ("anneal_steps",)
    search_space: ClassVar = {
        "penalty": lambda random: 10 ** random.uniform(-1, 5),
        "anneal_steps": lambda random: int(10 ** random.uniform(0, 4)),
    }
    search_names: ClassVar = {"penalty": "irm_lambda", "anneal_steps": "irm_penalty_anneal_iters"}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2, batch_size=2)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        logits = self.classifier(encode(batch.fresh[0]).embedding)
        return {"ce": F.cross_entropy(logits, batch.labels), "penalty": self.penalty(logits, batch)}

    def penalty(self, logits: Tensor, batch: Batch) -> Tensor:
        """The slope of each source's loss in a scale on its logits, squared without bias."""
        of_label = logits.gather(1, batch.labels[:, None])[:, 0]
        slopes = batch.by_source((logits.softmax(dim=1) * logits).sum(dim=1) - of_label)
        return (slopes[:, 0::2].mean(dim=1) * slopes[:, 1::2].mean(dim=1)).mean()

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        if batch.step == self.config.anneal_steps:
            optimizers.reset()  # the moments do not suit the jump in the gradient's size
        is_annealing = batch.step < self.config.anneal_steps
        self.weights["penalty"] = 1 if is_annealing else self.config.penalty
        return super().train_step(encode, batch, optimizers)
