"""Sharpness-aware minimization (Foret et al. 2021): a method that takes the step itself."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from trainer import Erm, option


class Sam(Erm):
    """Descends with the gradient of the worst weights nearby."""

    @dataclass(frozen=True)
    class Config:
        radius: float = option(0.05, "How far away those weights may be.", minimum=0)

    search_space: ClassVar = {"radius": lambda random: 10 ** random.uniform(-2, -1)}

    def train_step(self, encode, batch, optimizers):
        parameters = [*encode.backbone.parameters(), *self.parameters()]
        weights = [one for one in parameters if one.requires_grad]
        start = [one.detach().clone() for one in weights]

        ce = self(encode, batch)["ce"]
        uphill = optimizers.gradients(ce, weights)
        length = torch.nn.utils.get_total_norm(uphill)
        for weight, slope in zip(weights, uphill, strict=True):
            weight.detach().add_((self.config.radius * slope / length).nan_to_num(0))

        worst = self(encode, batch)["ce"]
        slopes = optimizers.gradients(worst, weights)
        for weight, before in zip(weights, start, strict=True):
            weight.detach().copy_(before)
        # A stand-in loss, whose gradient is those slopes.
        optimizers.descend(sum((w * slope).sum() for w, slope in zip(weights, slopes, strict=True)))
        return {"ce": ce, "worst": worst}
