"""Cross-entropy alone, with the best checkpoint or with weight averaging (Cha et al. 2021)."""

from torch import Tensor
from torch.nn import functional as F

from trainer.methods.base import Batch, Encode, Method


class Swad(Method):
    """Cross-entropy, with dense weight averaging (Cha et al. 2021)."""

    compiles_whole = True

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        logits = self.classifier(encode(batch.fresh[0]).embedding)
        return {"ce": F.cross_entropy(logits, batch.labels)}


class Erm(Swad):
    """Cross-entropy, with the checkpoint that validates best."""

    compiles_whole = True
    selection = "best-validation"
