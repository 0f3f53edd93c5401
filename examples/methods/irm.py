"""IRM (Arjovsky et al. 2019), as DomainBed runs it."""

from dataclasses import dataclass

from torch.nn import functional as F

from trainer import Method, Needs, option


class Irm(Method):
    """Asks for a classifier that is at its best in every source domain at once."""

    @dataclass(frozen=True)
    class Config:
        penalty: float = option(100.0, "The penalty's weight after the warm-up.", minimum=0)
        warm_up: int = option(500, "Steps at a weight of 1.", minimum=0)

    selection = "best-validation"

    @classmethod
    def needs(cls, recipe):
        return Needs(sources=2, batch_size=2)

    def train_step(self, encode, batch, optimizers):
        logits = self.classifier(encode(batch.fresh[0]).embedding)
        ce = F.cross_entropy(logits, batch.labels)
        penalty = invariance_penalty(batch.by_source(logits), batch.by_source(batch.labels))
        if batch.step == self.config.warm_up:
            optimizers.reset()  # Adam's moments do not suit the jump in the gradient's size
        weight = self.config.penalty if batch.step >= self.config.warm_up else 1
        optimizers.descend(ce + weight * penalty)
        return {"ce": ce, "penalty": penalty}


def invariance_penalty(logits, labels):
    """The slope of each source's loss in a scale on its logits, squared without bias."""
    slopes = (logits.softmax(-1) * logits).sum(-1) - logits.gather(-1, labels[..., None])[..., 0]
    return (slopes[:, 0::2].mean(1) * slopes[:, 1::2].mean(1)).mean()
