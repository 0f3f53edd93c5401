"""Batch-norm statistics, measured again for the selected weights."""

import torch

from featcache.backbones.backbone import Frozen
from trainer.data.batches import Batches
from trainer.engine.learner import Learner
from trainer.engine.loop import seed_generators

_NORM_BATCHES = 50


@torch.no_grad()
def refresh_norms(learner: Learner, batches: Batches) -> None:
    """Batch-norm statistics in the classifier are those of other weights than the selected."""
    learner.compiler.is_on = False  # too few passes to compile for
    steps = range(1, min(_NORM_BATCHES, batches.recipe.steps) + 1)
    seed_generators(batches.recipe.seed, 0, batches.device)
    frozen = Frozen(learner.backbone, learner.runtime)
    embeddings = (
        frozen(batch.anchored.images if batch.anchored else batch.fresh[0]).embedding
        for batch in batches.stream(steps)
    )
    torch.optim.swa_utils.update_bn(embeddings, learner.method.classifier)
