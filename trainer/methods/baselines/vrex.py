"""VREx (Krueger et al. 2021), as DomainBed runs it: IRM with another penalty."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from trainer.losses.domains import risks
from trainer.methods import Batch, Needs, Recipe, option
from trainer.methods.baselines.irm import Irm


class Vrex(Irm):
    """Penalises the variance of the sources' losses (Krueger et al. 2021)."""

    @dataclass(frozen=True)
    class Config(Irm.Config):
        penalty: float = option(10.0, "The penalty's weight after the annealing.", minimum=0)

    search_names: ClassVar = {"penalty": "vrex_lambda", "anneal_steps": "vrex_penalty_anneal_iters"}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2)

    def penalty(self, logits: Tensor, batch: Batch) -> Tensor:
        return risks(logits, batch.labels, batch.source_count).var(correction=0)
