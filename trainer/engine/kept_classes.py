"""The classes of a warm start that the new photos lack, and that its model must still find.

Fine-tuning lowers their logits and sharpens all others, even while their own rows stay as they are.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from trainer.config.spec import RunSpec
from trainer.data.batches import Batches
from trainer.engine.learner import Learner
from trainer.engine.warm_start import absent_classes, last_layer, training_inputs

_PENALTY = 0.1  # of the squared change in a row, for inputs of unit length


@dataclass(frozen=True)
class KeptClasses:
    """What the start made of them. Rows and logits are less their mean over the present classes."""

    layer: nn.Linear
    absent: Tensor
    present: Tensor
    rows: Tensor
    logits: Tensor  # of the training images

    @classmethod
    def held(cls, spec: RunSpec, learner: Learner, batches: Batches) -> Self | None:
        """Before the first step. No step moves their rows, which Adam would only ever lower."""
        layer = last_layer(learner.method.classifier)
        if layer is None or not len(absent := absent_classes(spec, learner.method.classifier)):
            return None
        inputs, labels = training_inputs(spec, learner, batches, layer)
        for parameter in layer.parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda gradient: gradient.index_fill(0, absent, 0))
        present = labels.unique()
        with torch.no_grad():
            rows = layer.weight - layer.weight[present].mean(dim=0)
            return cls(layer, absent, present, rows, _centred(layer(inputs), present))

    @torch.no_grad()
    def refit(self, spec: RunSpec, learner: Learner, batches: Batches) -> None:
        """After the last step, a ridge regression gives the training images the start's logits for
        these classes again, sharpened as the others' have been."""
        layer, absent, present = self.layer, self.absent, self.present
        inputs, _ = training_inputs(spec, learner, batches, layer)
        spread = _centred(layer(inputs), present)[:, present].std()
        sharpening = spread / self.logits[:, present].std()
        if not sharpening.isfinite():  # as with one class present
            return
        rows = sharpening * self.rows[absent]
        errors = sharpening * self.logits[:, absent] - inputs @ rows.T

        centred = inputs if layer.bias is None else inputs - inputs.mean(dim=0)
        gram = centred.T @ centred
        gram.diagonal().add_((_PENALTY * gram.trace() / len(inputs)).clamp(min=1e-12))
        change = torch.linalg.solve(gram, centred.T @ errors)
        layer.weight[absent] = layer.weight[present].mean(dim=0) + rows + change.T
        if layer.bias is not None:
            layer.bias[absent] = layer.bias[present].mean() + (errors - inputs @ change).mean(dim=0)


def _centred(logits: Tensor, present: Tensor) -> Tensor:
    return logits - logits[:, present].mean(dim=1, keepdim=True)
